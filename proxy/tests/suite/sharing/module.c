/* A module with one ordinary command, and one that blocks for ever without saying so. */
#include <stddef.h>

typedef int (*Command)(void *context, void **arguments, int count);

static int (*reply)(void *context, const char *text);
static void *(*block)(void *context, void *on_reply, void *on_timeout, void *on_free, long long ms);

static int plain(void *context, void **arguments, int count) { return reply(context, "OK"); }

static int hang(void *context, void **arguments, int count) {
    block(context, NULL, NULL, NULL, 0);
    return 0;
}

int RedisModule_OnLoad(void *context, void **arguments, int count) {
    int (*find)(const char *name, void *function) = *(void **)context;
    void (*describe)(void *context, const char *name, int version, int api);
    int (*add)(void *context, const char *name, Command run, const char *flags, int, int, int);

    find("RedisModule_SetModuleAttribs", &describe);
    find("RedisModule_CreateCommand", &add);
    find("RedisModule_ReplyWithSimpleString", &reply);
    find("RedisModule_BlockClient", &block);
    describe(context, "m", 1, 1);
    return add(context, "m.plain", plain, "readonly", 0, 0, 0) || add(context, "m.hang", hang, "", 0, 0, 0);
}
