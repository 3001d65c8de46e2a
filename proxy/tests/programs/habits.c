// Programs with awkward habits. The arguments are the address and the habit. Each connects, prints "ready", and starts
// when it reads a line.
#include "common.h"

#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <time.h>

enum { ROUNDS = 20000 };

static const char *address;
static int fd;

static void warm_up(void) {
    for (int round = 0; round < 100; round++) ping(fd);
}

// Counts until the connection ends, and prints the last count that it was told.
static void count(void) {
    char reply[32];
    long last = 0;
    while (send(fd, "INCR count\r\n", 12, MSG_NOSIGNAL) == 12 && read(fd, reply, sizeof reply) > 0)
        check(atol(reply + 1) == ++last);
    printf("told %ld\n", last);
}

static void write_only(void) {
    check(write(fd, "CLIENT REPLY OFF\r\n", 18) == 18);
    while (send(fd, "INCR count\r\n", 12, MSG_NOSIGNAL) == 12) usleep(100);
    check(errno == EPIPE || errno == ECONNRESET);
}

// Its last writes are still in the ring when it dies.
static void die(void) {
    warm_up();
    for (int round = 0; round < 100; round++) check(write(fd, "INCR count\r\n", 12) == 12);
    puts("written");
    raise(SIGKILL);
}

static void scribble(void) {
    unsigned long start = 0, end = 0;
    char line[512];
    for (FILE *maps = fopen("/proc/self/maps", "r"); !start && fgets(line, sizeof line, maps);)
        if (strstr(line, "memfd:rdmux")) sscanf(line, "%lx-%lx", &start, &end);
    // The library may unmap its own view.
    volatile char *view = mremap((void *)start, 0, end - start, MREMAP_MAYMOVE);
    check(view != MAP_FAILED);
    srandom(atoi(getenv("SEED")));
    for (int round = 0; round < 2000; round++) {
        send(fd, "PING\r\n", 6, MSG_NOSIGNAL | MSG_DONTWAIT);
        // The rings' states are at the start.
        view[random() % (round % 2 ? 256 : end - start)] = random();
        poll(&(struct pollfd){fd, POLLIN}, 1, round % 100 == 0);
        recv(fd, line, sizeof line, MSG_DONTWAIT);
    }
    puts("scribbled");
    getchar();
}

static void reconnect(void) {
    close(fd);
    fd = dial(address);
    warm_up();
}

// Stdio writes the first half of a request, and the library is given the second.
static void write_unseen(void) {
    static char value[6000];
    memset(value, 'v', sizeof value);
    for (int round = 0; round < 60; round++, reconnect()) {
        int size = round % 2 ? 10 : sizeof value, is_corked = round % 5 == 0;
        setsockopt(fd, IPPROTO_TCP, TCP_CORK, &is_corked, sizeof is_corked);
        usleep(round % 3 * 1000);
        check(write(fd, "PING\r\n", 6) == 6);
        dprintf(fd, "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$%d\r\n", size);
        check(write(fd, value, size) == size && write(fd, "\r\n", 2) == 2);
        shutdown(fd, SHUT_WR);
        expect(fd, "+PONG\r\n+OK\r\n");
    }
}

static void await_pong(void) {
    check(write(fd, "PING\r\n", 6) == 6 && poll(&(struct pollfd){fd, POLLIN}, 1, -1) == 1);
}

// rdmux moves the reply to the socket meanwhile.
static void leave_a_reply_unread(void) {
    char reply[8];
    for (int round = 0, count; round < 10; round++, reconnect()) {
        await_pong();
        for (clock_t start = clock(); round % 2 && clock() - start < CLOCKS_PER_SEC / 60;) {
            check(recv(fd, reply, 8, MSG_PEEK | MSG_DONTWAIT) == 7 && !ioctl(fd, FIONREAD, &count) && count == 7);
            check(poll(&(struct pollfd){fd, POLLIN}, 1, 0) == 1);
        }
        shutdown(fd, SHUT_RD);
        expect(fd, "+PONG\r\n");
    }
}

static void poll_in_handler(int signal) { poll(&(struct pollfd){fd, POLLIN}, 1, 0 * signal); }

static void be_interrupted(void) {
    char reply[64];
    await_pong();
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = poll_in_handler, .sa_flags = SA_RESTART}, NULL);
    ualarm(200, 200);
    check(recv(fd, reply, sizeof reply, MSG_WAITALL) == 7);
    static void *volatile blocks[64];
    for (int round = 0; round < 1000000; round++) free(blocks[round % 64]), blocks[round % 64] = malloc(16 + round % 3000);
    ualarm(0, 0);
}

static void set_a_low_water_mark(void) {
    warm_up();
    check(!setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){100}, sizeof(int)) && write(fd, "PING\r\n", 6) == 6);
    check(address[0] == '/' || poll(&(struct pollfd){fd, POLLIN}, 1, 20) == 0);
}

static void limit_file_sizes(void) {
    check(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 16, 1 << 16}));
    reconnect();
}

// There is room for one event, and two descriptors are always ready. Then one is closed unseen.
static void crowd_an_epoll(void) {
    int epoll = epoll_create1(0), ends[2], counts[2] = {0};
    struct epoll_event event = {EPOLLIN};
    check(!pipe(ends) && !epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    for (int round = 0; round < 100; round++) {
        check(write(fd, "PING\r\n", 6) == 6 && epoll_wait(epoll, &event, 1, -1) == 1);
        expect(fd, "+PONG\r\n");
    }
    check(!epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &(struct epoll_event){EPOLLOUT}));
    check(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){EPOLLOUT, {.u64 = 1}}));
    for (int round = 0; round < 100; round++) check(epoll_wait(epoll, &event, 1, -1) == 1), counts[event.data.u64]++;
    check(counts[0] > 30 && counts[1] > 30);
    check(!close(ends[1]) && !unseen(SYS_close, fd) && epoll_wait(epoll, &event, 1, 1) == 0);
}

static void wait_unseen(void) {
    char reply[7];
    for (int round = 0; round < 10; round++) {
        warm_up();
        check(write(fd, "PING\r\n", 6) == 6);
        check(syscall(SYS_ppoll, &(struct pollfd){fd, POLLIN}, 1, NULL, NULL, 8) == 1);
        check(round % 2 || round < 8 ? read(fd, reply, 7) == 7 : syscall(SYS_read, fd, reply, 7) == 7);
    }
}

static void nest_epolls(void) {
    int inner = epoll_create1(0), outer = epoll_create1(0);
    struct epoll_event event = {EPOLLIN, {.u64 = 7}};
    check(!epoll_ctl(inner, EPOLL_CTL_ADD, fd, &event));
    for (int round = 0; round < 200; round++) {
        if (round == 100) check(!epoll_ctl(outer, EPOLL_CTL_ADD, inner, &event));
        check(write(fd, "PING\r\n", 6) == 6);
        check(round < 100 || epoll_wait(outer, &event, 1, -1) == 1);
        check(epoll_wait(inner, &event, 1, round < 100 ? -1 : 0) == 1 && event.data.u64 == 7);
        expect(fd, "+PONG\r\n");
    }
}

static void *read_counts(void *unused) {
    char reply[32];
    for (int number = 1; number <= ROUNDS; number++) sprintf(reply, ":%d\r\n", number), expect(fd, reply);
    return unused;
}

static void read_and_write_at_once(void) {
    pthread_t reader;
    pthread_create(&reader, NULL, read_counts, NULL);
    for (int round = 0; round < ROUNDS; round++) check(write(fd, "INCR count\r\n", 12) == 12);
    pthread_join(reader, NULL);
}

static void cancel_a_reader(void) {
    for (int round = 0; round < 20; round++) {
        pthread_t reader;
        void *result;
        pthread_create(&reader, NULL, read_counts, NULL);
        check(!pthread_cancel(reader) && !pthread_join(reader, &result) && result == PTHREAD_CANCELED);
        ping(fd);
    }
}

static void *dial_for_ever(void *unused) {
    for (;;) close(dial(address));
    return unused;
}

// Some are cancelled in the middle of an offer.
static void cancel_a_dialler(void) {
    for (int round = 0; round < 100; round++) {
        pthread_t dialler;
        void *result;
        pthread_create(&dialler, NULL, dial_for_ever, NULL);
        usleep(20 * round);
        check(!pthread_cancel(dialler) && !pthread_join(dialler, &result) && result == PTHREAD_CANCELED);
    }
}

// The new program has the descriptor, and none of the library's memory.
static void exec_with_a_reply_due(void) {
    char script[128];
    warm_up();
    check(write(fd, "INCR count\r\n", 12) == 12);
    sprintf(script, "head -c 4 <&%1$d; printf 'INCR count\\r\\n' >&%1$d; head -c 4 <&%1$d", fd);
    execlp("bash", "bash", "-c", script, NULL);
}

// A file takes the number of a connection that was closed unseen.
static void reuse_the_number(void) {
    char bytes[8];
    warm_up();
    unseen(SYS_close, fd);
    check(syscall(SYS_openat, AT_FDCWD, "file", O_RDWR | O_CREAT, 0600) == fd);
    check(write(fd, "INCR n\r\n", 8) == 8 && pread(fd, bytes, 8, 0) == 8);
}

// The same, when an epoll has just reported a reply in the ring, or with the last two ways when none has.
static void reuse_a_reported_number(void) {
    for (int way = 0, ends[2]; way < 6; way++, reconnect()) {
        int epoll = epoll_create1(0), file = open("file", O_RDWR | O_CREAT | O_TRUNC, 0600);
        struct epoll_event event = {EPOLLIN};
        check(pwrite(file, "mine", 4, 0) == 4 && !epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
        for (int round = 0; round < 100; round++) {
            if (round) expect(fd, "+PONG\r\n");
            check(write(fd, "PING\r\n", 6) == 6);
            check(way < 4 ? epoll_wait(epoll, &event, 1, -1) : poll(&(struct pollfd){fd, POLLIN}, 1, -1));
        }
        unseen(SYS_close, fd);
        if (way == 0) check(open("file", O_RDWR) == fd);
        if (way == 1) check(fileno(fopen("file", "r+")) == fd);
        if (way == 2) check(syscall(SYS_dup3, file, fd, 0) == fd);
        if (way == 3) check(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && *ends == fd && write(ends[1], "mine", 4));
        if (way == 4) check(unseen(SYS_dup3, file, fd, 0) == fd);
        if (way == 5) check(unseen(SYS_openat, AT_FDCWD, "file", O_RDWR) == fd);
        char bytes[8];
        check(read(fd, bytes, 8) == 4 && !memcmp(bytes, "mine", 4));
        check(write(fd, "INCR n\r\n", 8) == 8);
    }
}

// Whoever gets the descriptor knows nothing of the rings, so a reply must come by the socket.
static void pass_the_descriptor_on(void) {
    int ends[2];
    check(!socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    for (int round = 0, count; round < 4; round++, reconnect()) {
        struct {
            struct cmsghdr header;
            int fd;
        } rights = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, fd};
        struct mmsghdr message = {{.msg_control = &rights, .msg_controllen = sizeof rights}};
        check(round % 2 ? sendmmsg(ends[0], &message, 1, 0) == 1 : !sendmsg(ends[0], &message.msg_hdr, 0));
        for (int ping = 0; ping < 100; ping++) {
            await_pong();
            check(!syscall(SYS_ioctl, fd, FIONREAD, &count) && count == 7);
            expect(fd, "+PONG\r\n");
        }
    }
}

// As Node does. The reply is in the ring, and the last event was of another kind.
static void close_by_syscall(void) {
    for (int round = 0; round < 20; round++, fd = dial(address)) {
        int epoll = epoll_create1(0);
        struct epoll_event event = {EPOLLIN};
        check(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) && epoll_wait(epoll, &event, 1, 1) == 0);
        warm_up();
        await_pong();
        check(!syscall(SYS_close, fd) && epoll_wait(epoll, &event, 1, 0) == 0 && !close(epoll));
    }
}

// As a program does that separates its privileges.
static void fork_and_close(void) {
    int status;
    char line[512];
    check(!epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN}));
    if (!fork()) {
        close(fd);
        for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);) check(!strstr(line, "memfd:rdmux"));
        _exit(0);
    }
    check(wait(&status) > 0 && status == 0);
    warm_up();
}

static volatile sig_atomic_t interruptions;

static void write_in_handler(int signal) { interruptions += write(fd, "PING\r\n", 6) == 6 && signal; }

// interrupt.c sends the signal, when a large write has to wake rdmux.
static void write_from_a_handler(void) {
    static char request[30000];
    int size = sprintf(request, "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$20000\r\n%020000d\r\n", 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = write_in_handler}, NULL);
    for (int pause = 1000; interruptions < 4; pause += 1000, reconnect()) {
        int before = interruptions;
        usleep(pause);
        check(write(fd, request, size) == size);
        expect(fd, "+OK\r\n");
        if (interruptions > before) expect(fd, "+PONG\r\n");
    }
}

// The proxy is paused at the first prompt, and killed with a request unread at the second.
static void meet_a_reset(void) {
    char reply[64];
    await_pong();
    puts("replied"), getchar();
    dprintf(fd, "PING\r\n");
    puts("written");
    check(poll(&(struct pollfd){fd, 0}, 1, -1) == 1 && recv(fd, reply, sizeof reply, MSG_WAITALL) == 7);
    check(recv(fd, reply, sizeof reply, 0) == -1 && errno == ECONNRESET);
}

// Each wait is brief enough to start with a spin, and then times out.
static void time_out(void) {
    int epoll = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    struct timeval limit = {0, 50000}, left = limit;
    fd_set set = {0};
    FD_SET(fd, &set);
    check(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) && !setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
    warm_up(), check(epoll_wait(epoll, &event, 1, 50) == 0);
    warm_up(), check(poll(&(struct pollfd){fd, POLLIN}, 1, 50) == 0);
    warm_up(), check(select(fd + 1, &set, NULL, NULL, &left) == 0 && left.tv_usec == 0);
    warm_up(), check(recv(fd, &event, 1, 0) == -1 && errno == EAGAIN);
    await_pong(), check(recv(fd, &event, 8, MSG_WAITALL) == 7);
}

static void idle(void) {
    int epoll = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
    for (int round = 0; round < 1000; round++) {
        check(write(fd, "PING\r\n", 6) == 6 && epoll_wait(epoll, &event, 1, -1) == 1);
        expect(fd, "+PONG\r\n");
    }
    puts("idle");
    epoll_wait(epoll, &event, 1, -1);
}

int main(int arguments_count, char **arguments) {
#define HABIT(name) {#name, name}
    struct {
        const char *name;
        void (*run)(void);
    } habits[] = {
        HABIT(count), HABIT(write_only), HABIT(die), HABIT(scribble), HABIT(write_unseen), HABIT(wait_unseen),
        HABIT(nest_epolls), HABIT(read_and_write_at_once), HABIT(cancel_a_reader), HABIT(exec_with_a_reply_due),
        HABIT(reuse_the_number), HABIT(idle), HABIT(leave_a_reply_unread), HABIT(be_interrupted),
        HABIT(set_a_low_water_mark), HABIT(limit_file_sizes), HABIT(crowd_an_epoll), HABIT(pass_the_descriptor_on),
        HABIT(close_by_syscall), HABIT(write_from_a_handler), HABIT(meet_a_reset), HABIT(time_out),
        HABIT(fork_and_close), HABIT(cancel_a_dialler), HABIT(reuse_a_reported_number),
    };
    check(arguments_count == 3);
    setlinebuf(stdout);
    fd = dial(address = arguments[1]);
    puts("ready");
    getchar();
    for (size_t at = 0; at < sizeof habits / sizeof *habits; at++)
        if (!strcmp(habits[at].name, arguments[2])) return habits[at].run(), 0;
    return 2;
}
