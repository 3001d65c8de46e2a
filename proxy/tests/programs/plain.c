// A program to build in unusual ways. It passes a greeting through a pipe, or starts the program that it is given.
#include <poll.h>
#include <unistd.h>

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=0"; }
#endif

int main(int count, char **words) {
    char bytes[6];
    int ends[2];
    if (count > 1) return execv(words[1], words + 1);
    if (pipe(ends) || write(ends[1], "hello\n", 6) != 6 || poll(&(struct pollfd){ends[0], POLLIN}, 1, -1) != 1) return 1;
    return read(ends[0], bytes, 6) != 6 || write(1, bytes, 6) != 6 || close(ends[0]);
}
