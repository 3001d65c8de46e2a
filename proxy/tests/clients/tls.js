// ioredis over TLS. Arguments: the port, the authority, and the client's certificate and key.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import Redis from "ioredis";

const [port, ...files] = process.argv.slice(2);
const [ca, cert, key] = files.map((file) => readFileSync(file));
const client = new Redis({ host: "127.0.0.1", port, tls: { ca, cert, key } });
const value = Buffer.alloc(3_000_000, "tls");
await client.set("large", value);
assert.ok(value.equals(await client.getBuffer("large")));
const counts = await Promise.all(Array.from({ length: 500 }, () => client.incr("m")));
assert.equal(counts.at(-1), 500);
const subscriber = client.duplicate();
await subscriber.subscribe("news");
const message = new Promise((resolve) => subscriber.on("message", (_, text) => resolve(text)));
await client.publish("news", "hello");
assert.equal(await message, "hello");
await Promise.all([client.quit(), subscriber.quit()]);
console.log("done");
