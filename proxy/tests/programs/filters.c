// Programs that are confined by a seccomp filter.
//
//   filters ADDRESS WHEN                  For each system call, works under a filter that kills for it, and prints
//                                         "survives NUMBER" if it does. WHEN says at what point the filter comes.
//   filters kill|refuse NUMBER COMMAND... Runs the command under a filter that kills for that call, or refuses it.
#include "common.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/select.h>

enum { CALLS = 470 };

static const char *address;
static int fd, epoll;

static void confine(int number, unsigned action) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, steps};
    // This is unseen, so that the library has no other warning than the filter itself.
    check(!unseen(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    if (getenv("UNSEEN")) check(!unseen(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter));
    else if (getenv("BY_PRCTL")) check(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
    else check(!syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter));
}

static void read_reply(const char *reply) {
    char bytes[16];
    check(read(fd, bytes, sizeof bytes) == (ssize_t)strlen(reply) && !memcmp(bytes, reply, strlen(reply)));
}

static void start(void) {
    fd = call_up(address), epoll = epoll_create1(0);
    check(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.u64 = 7}}));
}

// It makes few kinds of call, so that any other is the library's.
static void work(void) {
    static char large[8192];
    int size = sprintf(large, "SET key %08000d\r\n", 0);
    for (int round = 0; round < 12; round++) {
        struct epoll_event event;
        check(write(fd, large, size) == size);
        read_reply("+OK\r\n");
        check(write(fd, "PING\r\n", 6) == 6);
        if (round % 2) check(poll(&(struct pollfd){fd, POLLIN}, 1, -1) == 1);
        else check(epoll_wait(epoll, &event, 1, -1) == 1 && event.data.u64 == 7);
        read_reply("+PONG\r\n");
    }
}

static void finish(void) {
    work();
    check(!close(fd) && !close(epoll));
    _exit(0);
}

static int succeeds(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

static void try_call(const char *self, const char *when, int number) {
    if (!strcmp(when, "connected")) {
        start(), work();
        check(write(fd, "PING\r\n", 6) == 6 && poll(&(struct pollfd){fd, POLLIN}, 1, -1) == 1);
        confine(number, SECCOMP_RET_KILL_PROCESS);
        read_reply("+PONG\r\n");
        finish();
    }
    confine(number, SECCOMP_RET_KILL_PROCESS);
    if (!strcmp(when, "started")) start(), finish();
    // In a container, a program's parent has the filter too.
    pid_t child = strcmp(when, "inherited") ? 0 : fork();
    if (!child) execl(self, self, address, "work", NULL);
    _exit(!succeeds(child));
}

static void *await_push(void *unused) {
    read_reply("*-1\r\n");
    finish();
    return unused;
}

// Another thread is reading, inside the library, when the filter comes.
static void confine_a_sleeper(int number) {
    pthread_t sleeper;
    start(), work();
    check(write(fd, "BLPOP none 0.2\r\n", 16) == 16 && !pthread_create(&sleeper, NULL, await_push, NULL));
    confine(number, SECCOMP_RET_KILL_PROCESS);
    pause();
}

int main(int count, char **words) {
    check(count >= 3 && !setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    if (count > 3) {
        confine(atoi(words[2]), strcmp(words[1], "kill") ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_KILL_PROCESS);
        return execvp(words[3], words + 3);
    }
    address = words[1];
    if (!strcmp(words[2], "work")) start(), finish();
    if (!strcmp(words[2], "sleeper")) confine_a_sleeper(atoi(getenv("CALL")));
    setlinebuf(stdout);
    for (int number = 0; number < CALLS; number++) {
        pid_t child = fork();
        if (!child) try_call(words[0], words[2], number);
        if (succeeds(child)) printf("survives %d\n", number);
    }
}
