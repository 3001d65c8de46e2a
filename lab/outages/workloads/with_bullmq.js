// BullMQ's producer and worker. Every other job is a flow, a parent that waits for a child.

const { FlowProducer, Queue, Worker } = require("bullmq");
const { ioredisOptions, noteError, produce, record } = require("./workload.js");

const queueName = "jobs";
const options = { connection: ioredisOptions };

function openLane(lane) {
  const queue = new Queue(queueName, options).on("error", noteError);
  const flows = new FlowProducer(options).on("error", noteError);
  // A job with a priority is added by a script of its own. Only the idle lane uses that script, so
  // no other connection loads it into a new server on the idle lane's behalf.
  const opts = lane === "idle" ? { priority: 1 } : {};
  return (job, padding) => {
    if (job % 2 === 0) return queue.add("single", { job, padding });
    const children = [{ name: "child", queueName, data: { job, padding }, opts }];
    return flows.add({ name: "parent", queueName, data: { job }, children });
  };
}

// A flow is done only if both of its jobs have run.
const finishedChildren = new Set();

async function doJob({ name, data: { job } }) {
  if (name === "child") finishedChildren.add(job);
  else if (name === "single" || finishedChildren.has(job)) record(`done ${job}`);
}

if (process.argv[2] === "work") {
  new Worker(queueName, doJob, options).on("error", noteError);
} else {
  produce(openLane);
}
