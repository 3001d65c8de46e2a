// ioredis. Every other job is a transaction.

const Redis = require("ioredis");
const { ioredisOptions, noteError, produce } = require("./workload.js");

produce(() => {
  const client = new Redis(ioredisOptions).on("error", noteError);
  return async (job, padding) => {
    if (job % 2) {
      const replies = await client.multi().set("padding", padding).rpush("done", job).exec();
      for (const [error] of replies) if (error) throw error;
    } else {
      await client.set("padding", padding);
      await client.rpush("done", job);
    }
  };
});
