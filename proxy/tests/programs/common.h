// What the programs in this folder share. Each takes the proxy's port, or the path of its Unix socket.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define check(condition) \
    ((condition) ? (void)0 : (printf("line %d fails, with errno %d: %s\n", __LINE__, errno, #condition), exit(1)))

// The C library's own `syscall`, which is as hidden from the preload library as an instruction in the program.
#define unseen(...) ((long (*)(long, ...))dlsym(dlopen("libc.so.6", RTLD_LAZY), "syscall"))(__VA_ARGS__)

static void expect(int fd, const char *reply) {
    char bytes[64];
    ssize_t length = strlen(reply);
    check(recv(fd, bytes, length, MSG_WAITALL) == length && !memcmp(bytes, reply, length));
}

static void ping(int fd) {
    check(write(fd, "PING\r\n", 6) == 6);
    expect(fd, "+PONG\r\n");
}

static int call_up(const char *address) {
    struct sockaddr_in tcp = {AF_INET, htons(atoi(address)), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un local = {AF_UNIX};
    strncpy(local.sun_path, address, sizeof local.sun_path - 1);
    int is_local = address[0] == '/', fd = socket(is_local ? AF_UNIX : AF_INET, SOCK_STREAM, 0);
    check(!(is_local ? connect(fd, (void *)&local, sizeof local) : connect(fd, (void *)&tcp, sizeof tcp)));
    return fd;
}

// The library makes its offer at the first reply.
static int dial(const char *address) {
    int fd = call_up(address);
    for (int round = 0; round < 8; round++) ping(fd);
    return fd;
}
