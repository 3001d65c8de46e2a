// Starts a shell by each of the C library's calls for that, which prints its words and its LD_PRELOAD. If there is an
// argument, that file is removed first.
#include "common.h"

#include <spawn.h>

#define SCRIPT "echo $* $GIVEN [$LD_PRELOAD]"
// More than fit in registers.
#define WORDS "sh", "-c", SCRIPT, "-", "1", "2", "3", "4", "5", "6", NULL

int main(int count, char **arguments) {
    char *words[] = {WORDS}, preload[4096], *given[] = {"GIVEN=given", preload, NULL};
    snprintf(preload, sizeof preload, "LD_PRELOAD=%s", getenv("LD_PRELOAD"));
    check(count == 1 || !unlink(arguments[1]));
    // A call that fails must come back with the stack as it was.
    check(execl("/none", WORDS) == -1 && errno == ENOENT);
    for (int way = 0, status; way < 12; way++) {
        pid_t child = fork();
        if (child) {
            check(waitpid(child, &status, 0) == child && status == 0);
            continue;
        }
        switch (way) {
        case 0: return execl("/bin/sh", WORDS);
        case 1: return execlp("sh", WORDS);
        case 2: return execv("/bin/sh", words);
        case 3: return execvp("sh", words);
        case 4: return system("set 1 2 3 4 5 6; " SCRIPT);
        case 5: return pclose(popen("set 1 2 3 4 5 6; " SCRIPT, "w"));
        case 6: return execle("/bin/sh", WORDS, given);
        case 7: return execve("/bin/sh", words, given);
        case 8: return execvpe("sh", words, given);
        case 9: return fexecve(open("/bin/sh", O_RDONLY), words, given);
        case 10: return posix_spawn(&child, "/bin/sh", NULL, NULL, words, given) || wait(NULL) != child;
        case 11: return posix_spawnp(&child, "sh", NULL, NULL, words, given) || wait(NULL) != child;
        }
    }
}
