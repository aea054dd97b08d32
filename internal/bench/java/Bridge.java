import com.launchdarkly.eventsource.EventHandler;
import com.launchdarkly.eventsource.EventSource;
import com.launchdarkly.eventsource.MessageEvent;
import java.net.URI;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** The usual Java bridge: okhttp-eventsource into a KafkaProducer. */
public class Bridge {
  public static void main(String[] args) throws Exception {
    Properties settings = new Properties();
    settings.put("bootstrap.servers", System.getProperty("brokers"));
    boolean tuned = System.getProperty("variant").equals("tuned");
    if (tuned) {
      settings.put("compression.type", "lz4");
      settings.put("linger.ms", "20");
      settings.put("batch.size", "262144");
    }
    var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
    String topic = System.getProperty("topic");
    var unwritten = new CountDownLatch(Integer.getInteger("n"));

    EventHandler handler = new EventHandler() {
      public void onOpen() {}

      public void onClosed() {}

      public void onComment(String comment) {}

      public void onMessage(String type, MessageEvent event) {
        producer.send(new ProducerRecord<>(topic, event.getData()), (where, failure) -> {
          if (failure != null) {
            onError(failure);
          }
          unwritten.countDown();
        });
      }

      public void onError(Throwable failure) {
        failure.printStackTrace();
        Runtime.getRuntime().halt(1);
      }
    };
    var source = new EventSource.Builder(handler, URI.create(System.getProperty("url")));
    if (tuned) {
      // By default it reads 1,000 bytes at a time, and queues events without limit.
      source.readBufferSize(65536).maxEventTasksInFlight(10000);
    }
    source.build().start();

    unwritten.await();
    System.out.println("done {}");
    System.in.read();
    Runtime.getRuntime().halt(0);
  }
}
