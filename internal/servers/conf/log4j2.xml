<Configuration status="WARN">
  <Appenders>
    <Console name="console">
      <PatternLayout pattern="%d{ISO8601} %level %logger{1} %message%n"/>
    </Console>
  </Appenders>
  <Loggers>
    <Root level="info">
      <AppenderRef ref="console"/>
    </Root>
  </Loggers>
</Configuration>
