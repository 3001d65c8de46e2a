// node-redis. Every other job is a transaction.

const { createClient, createSentinel } = require("redis");
const { host, login, noteError, produce, sentinels, target } = require("./workload.js");

async function connect() {
  if (!sentinels) {
    const socket = { host, port: target.port };
    return createClient({ socket, ...login }).on("error", noteError).connect();
  }
  const options = { name: target.service, sentinelRootNodes: sentinels, nodeClientOptions: login };
  return createSentinel(options).on("error", noteError).connect();
}

produce(async () => {
  const client = await connect();
  return async (job, padding) => {
    if (job % 2) {
      await client.multi().set("padding", padding).rPush("done", String(job)).exec();
    } else {
      await client.set("padding", padding);
      await client.rPush("done", String(job));
    }
  };
});
