import com.rabbitmq.client.*;
import java.math.BigDecimal;
import java.util.*;

/** `send QUEUE` and `receive QUEUE`: one message with every header type, by RabbitMQ's Java client. */
public class JavaPeer {
    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(System.getenv("AMQP_URL"));
        byte[] body = new byte[256];
        for (int n = 0; n < body.length; n++) body[n] = (byte) n;

        try (Connection connection = factory.newConnection()) {
            Channel channel = connection.createChannel();
            if (arguments[0].equals("send")) {
                channel.confirmSelect();
                channel.basicPublish("", arguments[1], properties(headers()), body);
                channel.waitForConfirmsOrDie(30_000);
                return;
            }
            GetResponse got = channel.basicGet(arguments[1], true);
            expect("body", body, got.getBody());
            headers().forEach((name, value) -> {
                expect(name + " is there", true, got.getProps().getHeaders().containsKey(name));
                expect(name, value, got.getProps().getHeaders().get(name));
            });
            Object plain = got.getProps().builder().headers(null).build();
            expect("properties", properties(null).toString(), plain.toString());
        }
    }

    static Map<String, Object> headers() {
        Map<String, Object> headers = new TreeMap<>();
        headers.put("array", List.of(1, "two", List.of(false)));
        headers.put("bool", true);
        headers.put("bytes", new byte[] {0, -1});
        headers.put("decimal", new BigDecimal("-12.34"));
        headers.put("f32", 2f);
        headers.put("f64", -3d);
        headers.put("i16", (short) -300);
        headers.put("i32", -70_000);
        headers.put("i64", 1L << 40);
        headers.put("i8", (byte) 8);
        headers.put("string", "gr\u00fc\u00dfe");
        headers.put("table", Map.of("inner", Map.of("n", 1)));
        headers.put("timestamp", new Date(1_704_164_645_000L));
        headers.put("void", null);
        return headers;
    }

    static AMQP.BasicProperties properties(Map<String, Object> headers) {
        return new AMQP.BasicProperties.Builder()
            .appId("app").contentEncoding("identity").contentType("application/x-test")
            .correlationId("cause").deliveryMode(2).headers(headers).messageId("every-type")
            .priority(3).replyTo("replies").timestamp(new Date(1_700_000_000_000L)).type("kind")
            .build();
    }

    /** Boxed numbers are equal only within one class, so this compares the types too. */
    static void expect(String what, Object expected, Object actual) {
        if (!Objects.deepEquals(expected, withStrings(actual))) {
            throw new AssertionError(what + ": expected " + expected + ", got " + actual);
        }
    }

    static Object withStrings(Object value) {
        if (value instanceof List) return Arrays.asList(((List<?>) value).stream().map(JavaPeer::withStrings).toArray());
        return value instanceof LongString ? value.toString() : value;
    }
}
