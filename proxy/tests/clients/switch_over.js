// Writes, directly and by scripts, until a line comes. See suite/clients/switch_over.rs.
import assert from 'node:assert';
import Redis from 'ioredis';
import { Queue } from 'bullmq';

const [port, library, name] = process.argv.slice(2);
const options = { host: '127.0.0.1', port, username: 'app', password: 'secret', maxRetriesPerRequest: null };
const client = new Redis(options);
for (const event of ['error', 'close']) {
  client.on(event, (error) => assert.fail(`${event}: ${error}`));
}
let isOver = false;
process.stdin.on('data', () => { isOver = true; });

async function ioredis() {
  client.defineCommand('push', { numberOfKeys: 1, lua: "return redis.call('RPUSH', KEYS[1], ARGV[1])" });
  let count = 0;
  while (!isOver) {
    const both = await Promise.all([client.rpush(name, count), client.push(name, count + 1)]);
    assert.deepStrictEqual(both, [count + 1, count + 2]);
    // In a transaction, ioredis cannot load a missing script again.
    const replies = await client.multi().push(name, count + 2).incr(`${name}:rounds`).exec();
    count += 3;
    assert.deepStrictEqual(replies, [[null, count], [null, count / 3]]);
  }
  assert.deepStrictEqual(await client.lrange(name, 0, -1), Array.from({ length: count }, (_, at) => `${at}`));
}

async function bullmq() {
  const queue = new Queue(name, { connection: client });
  queue.on('error', assert.ifError);
  let count = 0;
  while (!isOver) {
    await queue.add('one', {});
    await queue.addBulk([{ name: 'two', data: {} }, { name: 'three', data: {} }]);
    count += 3;
    await client.incr(`${name}:rounds`);
  }
  assert.strictEqual(await queue.getWaitingCount(), count);
}

({ ioredis, bullmq })[library]().then(() => {
  console.log('done');
  process.exit(0);
});
