<?php
// phpredis, which peeks at its socket before each command. The argument is the port.

function connect(): Redis {
    $client = new Redis();
    $client->connect('127.0.0.1', (int) $GLOBALS['argv'][1]);
    $client->auth('pw');
    $client->select(3);
    return $client;
}

function check(mixed $actual, mixed $expected): void {
    if ($actual !== $expected) {
        throw new Exception(substr(var_export($actual, true), 0, 200) . ' is wrong');
    }
}

[$client, $other] = [connect(), connect()];
foreach ([...range(1, 300), 5000, 600000, 3 << 20] as $size) {
    check($client->set('k', $value = random_bytes($size)), true);
    check($other->get('k'), $value);
}
check($client->multi()->incr('n')->incr('n')->exec(), [1, 2]);
$client->watch('n');
$other->set('n', 7);
check($client->multi()->incr('n')->exec(), false);
check($client->pipeline()->rPush('q', 'job')->blPop(['q'], 60)->exec(), [1, ['q', 'job']]);

// It finds by that peek that the connection has ended, and makes another.
$client->rawCommand('QUIT');
do {
    try {
        $count = $client->get('n');
    } catch (RedisException) {
        $client = connect();
    }
} while (!isset($count));
check($count, '7');
echo "done\n";
