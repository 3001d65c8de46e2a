// redigo, with its pool, which scrubs each connection that it takes back. The argument is the port.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/gomodule/redigo/redis"
)

func expect(expected string) func(interface{}, error) {
	return func(reply interface{}, err error) {
		if actual := fmt.Sprintf("%s", reply); err != nil || actual != expected {
			log.Fatalf("%s is not %s: %v", actual, expected, err)
		}
	}
}

func main() {
	pool := &redis.Pool{MaxIdle: 2, Dial: func() (redis.Conn, error) {
		return redis.Dial("tcp", "127.0.0.1:"+os.Args[1],
			redis.DialPassword("pw"), redis.DialDatabase(3), redis.DialClientName("go"))
	}}
	client, other := pool.Get(), pool.Get()
	expect("go")(client.Do("CLIENT", "GETNAME"))
	client.Send("MULTI")
	client.Send("SET", "k", "v")
	client.Send("GET", "k")
	expect("[OK v]")(client.Do("EXEC"))

	other.Send("BLPOP", "q", 0)
	other.Flush()
	client.Do("RPUSH", "q", "job")
	expect("[q job]")(other.Receive())

	subscriber := redis.PubSubConn{Conn: other}
	subscriber.Subscribe("c")
	subscriber.Receive()
	client.Do("PUBLISH", "c", "news")
	expect("news")(subscriber.Receive().(redis.Message).Data, nil)

	expect("OK")(client.Do("MULTI"))
	client.Close()
	other.Close()
	for _, reused := range []redis.Conn{pool.Get(), pool.Get()} {
		expect("v")(reused.Do("GET", "k"))
	}
	fmt.Println("done")
}
