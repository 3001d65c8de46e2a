// A client on Java's selectors, and then on a blocking channel that another thread closes. The argument is the port.
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ClosedChannelException;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import java.util.concurrent.FutureTask;

public class Nio {
    static void exchange(SelectionKey key, String request, String reply) throws IOException {
        var channel = (SocketChannel) key.channel();
        ByteBuffer output = ByteBuffer.wrap(request.getBytes()), input = ByteBuffer.allocate(reply.length());
        while (input.hasRemaining()) {
            key.interestOps(SelectionKey.OP_READ | (output.hasRemaining() ? SelectionKey.OP_WRITE : 0));
            key.selector().select();
            key.selector().selectedKeys().clear();
            if (key.isWritable()) channel.write(new ByteBuffer[] {output});
            if (key.isReadable() && channel.read(input) < 0) throw new IOException("closed");
        }
        if (!new String(input.array()).equals(reply)) throw new IOException("wrong reply");
    }

    public static void main(String[] arguments) throws Exception {
        var channel = SocketChannel.open(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
        try (var selector = Selector.open()) {
            var key = channel.configureBlocking(false).register(selector, 0);
            exchange(key, "AUTH pw\r\n", "+OK\r\n");
            for (int count = 1; count <= 3000; count++) exchange(key, "INCR n\r\n", ":" + count + "\r\n");
            for (int size = 1; size < 500_000; size *= 2) {
                var value = "$" + 7 * size + "\r\n" + "abcdefg".repeat(size) + "\r\n";
                exchange(key, "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n" + value + "GET k\r\n", "+OK\r\n" + value);
            }
        }
        channel.configureBlocking(true);
        channel.write(ByteBuffer.wrap("BLPOP q 0\r\n".getBytes()));
        var reader = new FutureTask<>(() -> {
            try {
                return "read " + channel.read(ByteBuffer.allocate(1));
            } catch (ClosedChannelException closed) {
                return "done";
            }
        });
        new Thread(reader).start();
        channel.close();
        System.out.println(reader.get());
    }
}
