// What the Node workloads share: the target, the journal and the producer's loop.

const { appendFileSync } = require("node:fs");
const { createInterface } = require("node:readline");

const target = JSON.parse(process.env.TARGET);
const host = "127.0.0.1";
const login = target.password ? { username: target.username, password: target.password } : {};
const sentinels = target.sentinels?.map((port) => ({ host, port }));
const ioredisOptions = sentinels
  ? { sentinels, name: target.service, ...login }
  : { host, port: target.port, ...login };

function record(line) {
  appendFileSync(process.env.JOURNAL, `${line}\n`);
}

// Logs an error, and journals its code if it is an error reply. These libraries give connection
// failures no common type, but a reply's text begins with its code. LOADING is part of a restart.
function noteError(error) {
  console.error(String(error));
  for (const cause of [error, ...(error.previousErrors ?? []), ...(error.replies ?? [])]) {
    const code = /^([A-Z]{3,}) /.exec(cause?.message)?.[1];
    if (code && code !== "LOADING") record(`error ${code}`);
  }
}

// Sends the jobs that load.py asks for. `openLane` returns a function that sends one.
async function produce(openLane) {
  const lanes = { busy: await openLane("busy"), idle: await openLane("idle") };
  for await (const line of createInterface({ input: process.stdin })) {
    const [lane, job, size] = line.split(" ");
    try {
      await lanes[lane](Number(job), "x".repeat(Number(size)));
      console.log("accepted");
    } catch (error) {
      noteError(error);
      console.log("failed");
    }
  }
}

module.exports = { host, ioredisOptions, login, noteError, produce, record, sentinels, target };
