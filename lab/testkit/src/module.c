/* Stand-ins for commands of Redis 8.10 and of modules, flagged as a server would flag them. */
#include <stddef.h>
#include <stdio.h>
#include <strings.h>

typedef int (*Command)(void *context, void **arguments, int count);

static int (*reply)(void *context, const char *text);
static void *(*block)(void *context, void *on_reply, void *on_timeout, void *on_free, long long ms);
static unsigned long long (*client_id)(void *context);
static const char *(*text)(void *string, size_t *length);
static void *(*open_key)(void *context, void *name, int mode);
static int (*set_string)(void *key, void *value);
static void (*close_key)(void *key);

static int plain(void *context, void **arguments, int count) { return reply(context, "OK"); }

static int hang(void *context, void **arguments, int count) {
    block(context, NULL, NULL, NULL, 0);
    return 0;
}

/* TS.READ key timestamp [BLOCK ...] */
static int read_series(void *context, void **arguments, int count) {
    return (count > 3 ? hang : plain)(context, arguments, count);
}

/* PREPARE name field keeps the field for this connection. Any other subcommand returns it. */
static int import(void *context, void **arguments, int count) {
    static char fields[1024][32];
    char *field = fields[client_id(context) % 1024];
    if (count > 3 && !strcasecmp(text(arguments[1], NULL), "prepare")) {
        snprintf(field, sizeof *fields, "%s", text(arguments[3], NULL));
        return reply(context, "OK");
    }
    return reply(context, field);
}

/* SET key name value also stores the value. */
static int store(void *context, void **arguments, int count) {
    enum { WRITE = 2 };
    if (count == 5) {
        void *key = open_key(context, arguments[2], WRITE);
        set_string(key, arguments[4]);
        close_key(key);
    }
    return import(context, arguments, count);
}

int RedisModule_OnLoad(void *context, void **arguments, int count) {
    int (*find)(const char *name, void *function) = *(void **)context;
    void (*describe)(void *context, const char *name, int version, int api);
    int (*add)(void *context, const char *name, Command run, const char *flags, int, int, int);
    void *(*command)(void *context, const char *name);
    int (*add_under)(void *parent, const char *name, Command run, const char *flags, int, int, int);

    find("RedisModule_SetModuleAttribs", &describe);
    find("RedisModule_CreateCommand", &add);
    find("RedisModule_GetCommand", &command);
    find("RedisModule_CreateSubcommand", &add_under);
    find("RedisModule_ReplyWithSimpleString", &reply);
    find("RedisModule_BlockClient", &block);
    find("RedisModule_GetClientId", &client_id);
    find("RedisModule_StringPtrLen", &text);
    find("RedisModule_OpenKey", &open_key);
    find("RedisModule_StringSet", &set_string);
    find("RedisModule_CloseKey", &close_key);
    describe(context, "m", 1, 1);
    return add(context, "m.plain", plain, "readonly", 0, 0, 0)
        || add(context, "m.hang", hang, "", 0, 0, 0)
        || add(context, "m.follow", hang, "readonly", 1, 1, 1)
        || add(context, "json.get", plain, "readonly", 1, 1, 1)
        || add(context, "ts.read", read_series, "readonly", 1, 1, 1)
        || add(context, "blmovem", hang, "write blocking", 1, 2, 1)
        || add(context, "himport", import, "deny-oom", 0, 0, 0)
        || add(context, "m.session", import, "write", 0, 0, 0)
        || add(context, "m.import", NULL, "", 0, 0, 0)
        || add_under(command(context, "m.import"), "prepare", import, "deny-oom", 0, 0, 0)
        || add_under(command(context, "m.import"), "set", store, "write", 2, 2, 1);
}
