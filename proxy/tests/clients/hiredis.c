// hiredis: blocking calls with a timeout, a long pipeline, and the asynchronous interface. The argument is the port.
#include <assert.h>
#include <hiredis/async.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 5000 };

static char value[3 << 20];
static int answered;

static void take_count(redisAsyncContext *context, void *reply, void *unused) {
    assert(((redisReply *)reply)->integer == ROUNDS + ++answered);
    if (answered < ROUNDS) redisAsyncCommand(context, take_count, unused, "INCR n");
}

int main(int count, char **arguments) {
    assert(count > 1);
    redisContext *client = redisConnectWithTimeout("127.0.0.1", atoi(arguments[1]), (struct timeval){90, 0});
    redisReply *reply = redisCommand(client, "AUTH pw");
    assert(!strcmp(reply->str, "OK") && redisSetTimeout(client, (struct timeval){90, 0}) == REDIS_OK);
    for (size_t at = 0; at < sizeof value; at++) value[at] = random();
    for (size_t size = 3; size <= sizeof value; size *= 2) {
        redisCommand(client, "SET k %b", value, size);
        reply = redisCommand(client, "GET k");
        assert(reply->len == size && !memcmp(reply->str, value, size));
    }
    for (int round = 1; round <= ROUNDS; round++) redisAppendCommand(client, "INCR n");
    for (int round = 1; round <= ROUNDS; round++)
        assert(redisGetReply(client, (void **)&reply) == REDIS_OK && reply->integer == round);

    redisAsyncContext *context = redisAsyncConnect("127.0.0.1", atoi(arguments[1]));
    redisAsyncCommand(context, NULL, NULL, "AUTH pw");
    redisAsyncCommand(context, take_count, NULL, "INCR n");
    while (answered < ROUNDS) {
        struct pollfd wait = {context->c.fd, POLLIN | (*context->c.obuf ? POLLOUT : 0)};
        assert(poll(&wait, 1, -1) == 1);
        if (wait.revents & POLLOUT) redisAsyncHandleWrite(context);
        if (wait.revents & POLLIN) redisAsyncHandleRead(context);
    }
    puts("done");
}
