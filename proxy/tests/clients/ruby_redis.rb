# ruby-redis. The argument is the port.
require "redis"

def connect = Redis.new(port: Integer(ARGV[0]), password: "pw", db: 3, id: "ruby")

def check(actual, expected)
  raise "#{actual.inspect} is not #{expected.inspect}" unless actual == expected
end

client, other = connect, connect
check client.call(%w[client getname]), "ruby"
check client.multi { |transaction| 2.times { transaction.incr("n") } }, [1, 2]
spoiled = client.watch("n") do
  other.set("n", 7)
  client.multi { |transaction| transaction.incr("n") }
end
check spoiled, nil

popper = Thread.new { other.blpop("q", timeout: 60) }
client.rpush("q", "job")
check popper.value, %w[q job]

received = nil
other.subscribe("c") do |on|
  on.subscribe { client.publish("c", "news") }
  on.message do |_, message|
    received = message
    other.unsubscribe
  end
end
check [received, other.get("n")], %w[news 7]
puts "done"
