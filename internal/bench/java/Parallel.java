import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Confluent's parallel-consumer in key order, with a handler that waits as long as its record says. */
public class Parallel {
  public static void main(String[] args) throws Exception {
    Properties settings = new Properties();
    settings.put("bootstrap.servers", System.getProperty("brokers"));
    settings.put("group.id", System.getProperty("group"));
    settings.put("auto.offset.reset", "earliest");
    settings.put("enable.auto.commit", "false");
    int n = Integer.getInteger("n");
    int workers = Integer.getInteger("workers");
    var options = ParallelConsumerOptions.<String, String>builder()
        .ordering(ParallelConsumerOptions.ProcessingOrder.KEY)
        .maxConcurrency(workers);
    if (System.getProperty("variant").equals("tuned")) {
      // By default it looks two records ahead for each worker, and widens that slowly.
      settings.put("max.poll.records", "5000");
      options.messageBufferSize(Math.max(10000, 20 * workers));
    }
    options.consumer(new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer()));
    var processor = ParallelStreamProcessor.createEosStreamProcessor(options.build());
    processor.subscribe(List.of(System.getProperty("topic")));

    // When each offset's handler began and ended, in nanoseconds.
    ByteBuffer trace = ByteBuffer.allocate(16 * n);
    var unhandled = new CountDownLatch(n);
    var started = new AtomicBoolean();
    long zero = System.nanoTime();
    processor.poll(context -> {
      if (!started.get() && !started.getAndSet(true)) {
        System.out.println("start");
      }
      int at = 16 * (int) context.offset();
      trace.putLong(at, System.nanoTime() - zero);
      try {
        Thread.sleep(Integer.parseInt(context.value(), 0, 4, 10));
      } catch (InterruptedException e) {
        throw new IllegalStateException(e);
      }
      trace.putLong(at + 8, System.nanoTime() - zero);
      unhandled.countDown();
    });

    unhandled.await();
    System.out.println("done {}");
    System.in.read();
    Files.write(Path.of(System.getProperty("file")), trace.array());
    Runtime.getRuntime().halt(0);
  }
}
