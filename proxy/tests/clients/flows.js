// BullMQ's flows, while the test disturbs the servers. The argument is the proxy's port. It says "working" after
// each round of work, and ends with one more round when it reads a line.
import assert from "node:assert/strict";
import { setTimeout as pause } from "node:timers/promises";
import { FlowProducer, Queue, QueueEvents, Worker } from "bullmq";

const connection = { host: "127.0.0.1", port: Number(process.argv[2]) };
let isEnding = false;
process.stdin.once("data", () => (isEnding = true));

const sum = async (job) => Object.values(await job.getChildrenValues()).reduce((a, b) => a + b);

// Each prefix is on another node, where BullMQ sends only the digests of scripts that it has sent once.
const services = ["{a}", "{b}"].map((prefix) => {
  const options = { connection, prefix };
  return {
    prefix,
    parts: new Queue("parts", options),
    events: new QueueEvents("sums", options),
    workers: [new Worker("parts", async (job) => job.data * 2, options), new Worker("sums", sum, options)],
  };
});
const producer = new FlowProducer({ connection });
for (const { parts, events } of services) {
  await events.waitUntilReady();
  while ((await parts.getWorkers()).length === 0) await pause(5);
}

for (let round = 1, isLast = false; !isLast; round++) {
  isLast = isEnding;
  for (const { prefix, events } of services) {
    const children = [1, 2, 3].map((n) => ({ name: "double", queueName: "parts", prefix, data: round + n }));
    const flow = await producer.add({ name: "sum", queueName: "sums", prefix, children });
    assert.equal(await flow.job.waitUntilFinished(events, 60000), 6 * round + 12);
  }
  console.log("working");
}
await Promise.all([producer, ...services.flatMap((it) => [it.parts, it.events, ...it.workers])].map((it) => it.close()));
console.log("done");
process.exit();
