version: "2"
run:
  build-tags: [integration]
linters:
  default: standard
  enable: [bodyclose, errorlint, forbidigo, misspell, nolintlint, unconvert]
  settings:
    forbidigo:
      forbid:
        - pattern: \.DescribeCluster$
          msg: it aborts the process when a fenced broker answers; use rdk.Client.Brokers
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
