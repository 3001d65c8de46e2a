// ioredis, node-redis and BullMQ. The arguments are the port and the library.
import assert from "node:assert/strict";
import { once } from "node:events";
import { setTimeout as pause } from "node:timers/promises";
import { Queue, QueueEvents, Worker } from "bullmq";
import Redis from "ioredis";
import { createClient } from "redis";

const port = Number(process.argv[2]);
const connection = { host: "127.0.0.1", port, password: "pw", db: 3 };

const libraries = {
  async ioredis() {
    const [client, other] = [new Redis(connection), new Redis(connection)];
    assert.deepEqual(await client.multi().incr("n").incr("n").exec(), [[null, 1], [null, 2]]);
    await client.watch("n");
    await other.set("n", 7);
    assert.equal(await client.multi().incr("n").exec(), null);

    const popped = other.blpop("q", 0);
    await client.rpush("q", "job");
    assert.deepEqual(await popped, ["q", "job"]);

    await other.subscribe("c");
    const message = once(other, "message");
    await client.publish("c", "news");
    assert.deepEqual(await message, ["c", "news"]);
    assert.deepEqual([await client.quit(), await other.quit()], ["OK", "OK"]);
  },

  async "node-redis"() {
    for (const RESP of [2, 3]) {
      const options = { url: `redis://:pw@127.0.0.1:${port}/3`, RESP, name: "node" };
      const [client, other] = [await createClient(options).connect(), await createClient(options).connect()];
      await client.flushDb();
      assert.equal(await client.clientGetName(), "node");
      const counts = await Promise.all(Array.from({ length: 3000 }, () => client.incr("n")));
      assert.ok(counts.every((count, index) => count === index + 1));
      assert.deepEqual(await client.multi().set("k", "v").get("k").exec(), ["OK", "v"]);

      const popped = other.blPop("q", 0);
      await client.rPush("q", "job");
      assert.equal((await popped).element, "job");

      let deliver;
      const message = new Promise((resolve) => (deliver = resolve));
      await other.subscribe(`c${RESP}`, deliver);
      await client.publish(`c${RESP}`, "news");
      assert.equal(await message, "news");
      await Promise.all([client.close(), other.close()]);
    }
  },

  async bullmq() {
    const [queue, events] = [new Queue("work", { connection }), new QueueEvents("work", { connection })];
    const worker = new Worker("work", async (job) => job.data * 2, { connection, concurrency: 4 });
    await events.waitUntilReady();
    while ((await queue.getWorkers()).length !== 1) await pause(5);
    const numbers = Array.from({ length: 100 }, (_, number) => number);
    const run = async (number) => (await queue.add("double", number, { delay: number % 3 })).waitUntilFinished(events);
    events.setMaxListeners(0);
    queue.setMaxListeners(0);
    assert.deepEqual(await Promise.all(numbers.map(run)), numbers.map((number) => number * 2));
    await Promise.all([worker.close(), events.close(), queue.close()]);
  },
};

await libraries[process.argv[3]]();
console.log("done");
