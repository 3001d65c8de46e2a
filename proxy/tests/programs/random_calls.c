// Makes a seeded sequence of socket calls, and prints each result. The arguments are the address and the seed.
//
// Every request is an ECHO, so each byte that is read is checked. Before a call whose result depends on what has
// arrived, the program waits until all that is owed has. Its output then depends on the seed alone.
#include "common.h"

#include <linux/tcp.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/uio.h>

// A socket surely holds SMALL unread bytes. LARGE is more than a ring does.
enum { STEPS = 400, SMALL = 24 << 10, LARGE = 1200 << 10, UNTOUCHED = 4242 };

static const char *address;
static int fd, epoll, is_blocking, pipe_ends[2];
static char request[LARGE + 64], owed[LARGE + 64], buffer[LARGE + 64];
static size_t owed_size, all_bytes, socket_bytes;

static size_t below(size_t limit) { return random() % limit; }

// `errno` is shown after a success too, since the library must leave it alone.
#define show(call) (errno = UNTOUCHED, shown(#call, (call)))
static long shown(const char *call, long result) {
    printf("%.24s = %ld, errno %d\n", call, result, errno);
    return result;
}

static void set_blocking(int blocks) {
    int flag = !(is_blocking = blocks);
    check(!(below(2) ? ioctl(fd, FIONBIO, &flag) : fcntl(fd, F_SETFL, blocks ? 0 : O_NONBLOCK)));
}

static void settle(void) {
    for (int count = -1; count != (int)owed_size; sched_yield()) check(!ioctl(fd, FIONREAD, &count));
}

static size_t make_request(size_t size) {
    char *value = request + sprintf(request, "*2\r\n$4\r\nECHO\r\n$%zu\r\n", size), *reply = request + 14;
    for (size_t at = 0, start = below(251); at < size; at++) value[at] = (start + at) % 251;
    char *end = mempcpy(value + size, "\r\n", 2);
    memcpy(owed + owed_size, reply, end - reply);
    owed_size += end - reply;
    return end - request;
}

static void send_request(size_t length) {
    for (size_t at = 0, part; at < length; at += part) {
        part = below(3) ? length - at : 1 + below(length - at);
        size_t cut = below(part + 1);
        char *start = request + at;
        struct iovec vectors[] = {{start, cut}, {NULL, 0}, {start + cut, part - cut}};
        struct msghdr message = {.msg_iov = vectors, .msg_iovlen = 3};
        switch (below(5)) {
        case 0: show(write(fd, start, part)); break;
        case 1: show(writev(fd, vectors, 3)); break;
        case 2: show(send(fd, start, part, MSG_NOSIGNAL)); break;
        case 3: show(sendto(fd, start, part, 0, NULL, 0)); break;
        default: show(sendmsg(fd, &message, 0));
        }
    }
}

static void take(long count, int flags) {
    if (count <= 0) return;
    check((size_t)count <= owed_size && !memcmp(buffer, owed, count));
    if (flags & MSG_PEEK) return;
    memmove(owed, owed + count, owed_size -= count);
    all_bytes += count;
}

static void drain(void) {
    set_blocking(1);
    if (owed_size) take(show(recv(fd, buffer, owed_size, MSG_WAITALL)), 0);
}

static void receive(void) {
    settle();
    size_t size = below(4) ? below(2 * owed_size + 2) : below(4) ? owed_size : 0, cut = below(size + 1);
    int flags = (below(4) ? 0 : MSG_PEEK) | (below(4) ? 0 : MSG_DONTWAIT) | (below(4) || size > owed_size ? 0 : MSG_WAITALL);
    if (is_blocking && !owed_size) flags |= MSG_DONTWAIT;
    struct sockaddr_storage from;
    socklen_t from_size = sizeof from;
    struct iovec vectors[] = {{buffer, cut}, {buffer + cut, size - cut}};
    struct msghdr message = {&from, sizeof from, vectors, 2, request, 64, -1};
    switch (below(flags ? 3 : 5)) {
    case 0: return take(show(recv(fd, buffer, size, flags)), flags);
    case 1: take(show(recvfrom(fd, buffer, size, flags, (void *)&from, &from_size)), flags); break;
    case 2: take(show(recvmsg(fd, &message, flags)), flags); break;
    case 3: return take(show(read(fd, buffer, size)), 0);
    default: return take(show(readv(fd, vectors, 2)), 0);
    }
    printf("%u %u %zu %d\n", from_size, message.msg_namelen, (size_t)message.msg_controllen, message.msg_flags);
}

static void watch(int operation, unsigned events) {
    show(epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.u64 = 1 + below(1000)}}));
}

static void show_events(int timeout) {
    struct epoll_event events[4];
    unsigned long sum = 0;
    int count = below(2) ? show(epoll_wait(epoll, events, 4, timeout)) : show(epoll_pwait(epoll, events, 4, timeout, NULL));
    while (count-- > 0) sum += events[count].data.u64 << 32 | events[count].events;
    printf("events %lx\n", sum);
}

// With `waits` it asks only for a reply, which is sure to come.
static void poll_or_select(int waits) {
    int also_write = !waits && below(2), millis = waits ? 60000 : below(8) == 0;
    struct pollfd list[] = {{fd, POLLIN | POLLRDHUP | (also_write ? POLLOUT : 0)}, {-1, POLLIN}, {pipe_ends[0], POLLIN}};
    struct timespec precise = {millis / 1000, millis % 1000 * 1000000};
    struct timeval coarse = {millis / 1000, millis % 1000 * 1000};
    fd_set readers = {0}, writers = {0};
    FD_SET(fd, &readers);
    FD_SET(pipe_ends[0], &readers);
    if (also_write) FD_SET(fd, &writers);
    switch (below(4)) {
    case 0: show(poll(list, 3, millis)); break;
    case 1: show(ppoll(list, 3, &precise, NULL)); break;
    case 2: show(select(64, &readers, &writers, NULL, &coarse)); break;
    default: show(pselect(64, &readers, &writers, NULL, &precise, NULL));
    }
    printf("%x %x %x %d %d\n", list[0].revents, list[1].revents, list[2].revents, FD_ISSET(fd, &readers), FD_ISSET(fd, &writers));
}

static void ask(void) {
    size_t size = below(4) ? below(100) : below(SMALL / 2);
    if (owed_size + size > SMALL) drain();
    send_request(make_request(size));
    if (below(4)) poll_or_select(1);
}

// The kernel may repeat an edge, so only the first is shown.
static void wait_on_epoll(void) {
    unsigned kinds[] = {0, 0, 0, EPOLLET, EPOLLET, EPOLLRDHUP}, kind = below(24) ? kinds[below(6)] : EPOLLONESHOT;
    drain();
    watch(EPOLL_CTL_ADD, EPOLLIN | kind);
    watch(EPOLL_CTL_MOD, EPOLLIN | kind);
    for (int round = below(4); round >= 0; round--) {
        send_request(make_request(below(5000)));
        show_events(60000);
        settle();
        if (kind != EPOLLET) show_events(0);
        drain();
        show_events(0);
        if (kind == EPOLLONESHOT) watch(EPOLL_CTL_MOD, EPOLLIN | kind);
    }
    watch(EPOLL_CTL_MOD, EPOLLIN);
}

static void change_epoll(void) {
    unsigned events[] = {0, EPOLLIN, EPOLLOUT, EPOLLIN | EPOLLOUT};
    watch(1 + below(3), events[below(4)]);
    settle();
    show_events(below(8) == 0);
}

static void ignore(int signal) { (void)signal; }

static void wait_in_vain(void) {
    drain();
    struct timeval timeout = {0, 1000}, none = {0};
    if (below(2)) {
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
        show(read(fd, buffer, 1));
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &none, sizeof none);
        return;
    }
    setitimer(ITIMER_REAL, &(struct itimerval){timeout, timeout}, NULL);
    below(2) ? show(read(fd, buffer, 1)) : show(poll(&(struct pollfd){fd, POLLIN}, 1, -1));
    setitimer(ITIMER_REAL, &(struct itimerval){none, none}, NULL);
}

static void make_mistakes(void) {
    settle();
    volatile int too_many = 5000;
    static struct iovec vectors[5000];
    show(read(fd, buffer, 0));
    show(write(fd, buffer, 0));
    show(readv(fd, vectors, too_many));
    show(writev(fd, vectors, too_many));
    show(recv(fd, buffer, 1, MSG_OOB | MSG_DONTWAIT));
    show(epoll_wait(epoll, (void *)buffer, too_many - 5000, 0));
    show(ppoll(&(struct pollfd){fd, POLLIN}, 1, &(struct timespec){0, -1}, NULL));
    show(epoll_ctl(epoll, EPOLL_CTL_MOD, fd, NULL));
}

// These leave the ring, with requests or replies in it.
static void do_something_rare(void) {
    int old = fd, file;
    size_t length;
    switch (below(5)) {
    case 0:
        epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL);
        fd = below(2) ? show(dup(old)) : show(fcntl(old, F_DUPFD_CLOEXEC, 0));
        show(close(old));
        break;
    case 1:
        length = make_request(below(100));
        check(write(file = memfd_create("request", 0), request, length) > 0);
        show(sendfile(fd, file, &(off_t){0}, length));
        close(file);
        break;
    case 2:
        fflush(stdout);
        if (!fork()) _exit(close(fd));
        check(wait(&file) > 0 && !file);
        break;
    case 3:
        fflush(stdout);
        if (!fork()) drain(), fflush(stdout), _exit(0);
        check(wait(&file) > 0 && !file);
        owed_size = 0;
        set_blocking(1);
        break;
    default: make_mistakes();
    }
    drain();
}

static void hang_up(void) {
    struct tcp_info info = {0};
    switch (below(3)) {
    case 0: show(shutdown(fd, SHUT_WR)); break;
    case 1:
        show(write(fd, "QUIT\r\n", 6));
        owed_size = stpcpy(owed + owed_size, "+OK\r\n") - owed;
        break;
    default: goto close;
    }
    drain();
    show(read(fd, buffer, 1));
    poll_or_select(0);
close:
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    socket_bytes += info.tcpi_bytes_received;
    show(below(2) ? close(fd) : syscall(SYS_close, fd));
    show(read(fd, buffer, 1));
    show_events(0);
    owed_size = 0;
}

int main(int count, char **arguments) {
    check(count == 3 && !pipe(pipe_ends));
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    srandom(atoi(arguments[2]));
    address = arguments[1], epoll = epoll_create1(0), fd = dial(address), is_blocking = 1;
    for (int step = 0; step < STEPS; step++) {
        size_t choice = below(100);
        if (choice < 30) ask();
        else if (choice < 58) receive();
        else if (choice < 68) settle(), poll_or_select(0);
        else if (choice < 78) change_epoll();
        else if (choice < 84) wait_on_epoll();
        else if (choice < 90) set_blocking(below(2));
        else if (choice < 93) drain(), send_request(make_request(below(LARGE))), drain();
        else if (choice < 95) wait_in_vain();
        else if (choice < 97) do_something_rare();
        else hang_up(), fd = dial(address), is_blocking = 1;
    }
    hang_up();
    printf("percent by TCP: %zu\n", 100 * socket_bytes / all_bytes);
}
