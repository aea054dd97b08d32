package servers

import "strconv"

var druidFlags = []string{
	quickJIT,
	"-XX:MaxDirectMemorySize=1g",
	"-Djava.util.logging.manager=org.apache.logging.log4j.jul.LogManager",
	"-Dzookeeper.jmx.log4j.disable=true",
	"--add-exports=java.base/jdk.internal.misc=ALL-UNNAMED",
	"--add-exports=java.base/jdk.internal.ref=ALL-UNNAMED",
	"--add-opens=java.base/java.io=ALL-UNNAMED",
	"--add-opens=java.base/java.lang=ALL-UNNAMED",
	"--add-opens=java.base/java.nio=ALL-UNNAMED",
	"--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED",
	"--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
	"--add-opens=jdk.management/com.sun.management.internal=ALL-UNNAMED",
}

// druidServices poll each other every second or two, not every minute, so that
// new rows and segments show soon.
var druidServices = []struct {
	name, heap string
	settings   map[string]string
}{
	{"coordinator", "768m", map[string]string{
		"druid.coordinator.asOverlord.enabled":         "true",
		"druid.coordinator.asOverlord.overlordService": "druid/overlord",
		"druid.coordinator.startDelay":                 "PT1S",
		"druid.coordinator.period":                     "PT2S",
		"druid.manager.segments.pollDuration":          "PT2S",
		"druid.indexer.queue.startDelay":               "PT1S",
		"druid.indexer.storage.type":                   "metadata",
	}},
	// An Indexer runs each task as a thread, where a Middle Manager starts a JVM.
	{"indexer", "2g", map[string]string{
		"druid.indexer.task.baseDir":         "var/indexer",
		"druid.segment.handoff.pollDuration": "PT1S",
	}},
	// A task ends only once a Historical has loaded its segments.
	{"historical", "512m", map[string]string{
		"druid.segmentCache.locations": `[{"path":"var/cache","maxSize":"2g"}]`,
	}},
	{"broker", "768m", map[string]string{
		"druid.broker.http.numConnections":        "5",
		"druid.sql.planner.metadataRefreshPeriod": "PT1S",
	}},
	{"router", "256m", map[string]string{
		"druid.router.managementProxy.enabled":  "true",
		"druid.router.defaultBrokerServiceName": "druid/broker",
		"druid.router.coordinatorServiceName":   "druid/coordinator",
	}},
}

// configureDruid picks the ports, writes each process's files, and returns the
// URL of each service by its name.
func configureDruid(g *group, opts DruidOptions) (map[string]string, error) {
	ports, err := freePorts(2 + len(druidServices))
	if err != nil {
		return nil, err
	}
	zookeeper, derby, ports := ports[0], ports[1], ports[2:]
	files := map[string]string{
		"conf/log4j2.xml": log4jConfig,
		"conf/zoo.cfg": propertiesFile(map[string]string{
			"dataDir":            g.path("zookeeper"),
			"clientPortAddress":  loopback,
			"clientPort":         zookeeper,
			"tickTime":           "2000",
			"admin.enableServer": "false",
		}),
		"conf/common.runtime.properties": propertiesFile(map[string]string{
			"druid.host":            loopback,
			"druid.bindOnHost":      "true",
			"druid.zk.service.host": address(zookeeper),

			// Extensions on the class path, as Kafka's is, load without being listed.
			"druid.extensions.loadList": "[]",

			"druid.metadata.storage.type":                 "derby",
			"druid.metadata.storage.connector.connectURI": "jdbc:derby://" + address(derby) + "/var/metadata;create=true",
			"druid.metadata.storage.connector.host":       loopback,
			"druid.metadata.storage.connector.port":       derby,
			"druid.storage.type":                          "local",
			"druid.storage.storageDirectory":              "var/segments",
			"druid.indexer.logs.type":                     "file",
			"druid.indexer.logs.directory":                "var/task-logs",

			"druid.selectors.indexing.serviceName":    "druid/overlord",
			"druid.selectors.coordinator.serviceName": "druid/coordinator",
			"druid.lookup.enableLookupSyncOnStartup":  "false",

			"druid.worker.capacity":             strconv.Itoa(opts.Slots),
			"druid.server.http.numThreads":      "20",
			"druid.processing.numThreads":       "1",
			"druid.processing.numMergeBuffers":  "2",
			"druid.processing.buffer.sizeBytes": "32MiB",
		}),
	}
	urls := map[string]string{}
	for i, service := range druidServices {
		urls[service.name] = "http://" + address(ports[i])
		files["conf/"+service.name+"/runtime.properties"] = propertiesFile(service.settings, map[string]string{
			"druid.service":       "druid/" + service.name,
			"druid.plaintextPort": ports[i],
		}, opts.Properties)
	}
	return urls, g.write(files)
}
