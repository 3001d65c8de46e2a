// A library to load behind the preload library. When that sends one byte, it raises SIGUSR1, by turns just before and
// just after.
#define _GNU_SOURCE
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static long interrupted(size_t length, long number, int fd, const void *bytes, size_t count, int flags) {
    static int turn, is_inside;
    if (length != 1 || is_inside) return syscall(number, fd, bytes, count, flags, NULL, 0);
    is_inside = 1;
    if (++turn % 2) raise(SIGUSR1);
    long result = syscall(number, fd, bytes, count, flags, NULL, 0);
    if (turn % 2 == 0) raise(SIGUSR1);
    is_inside = 0;
    return result;
}

ssize_t send(int fd, const void *bytes, size_t length, int flags) {
    return interrupted(length, SYS_sendto, fd, bytes, length, flags);
}

int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags) {
    return interrupted(messages->msg_hdr.msg_iov->iov_len, SYS_sendmmsg, fd, messages, count, flags);
}
