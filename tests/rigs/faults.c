/* For LD_PRELOAD: faults at the C library's door, so that they fit any code above it.
 *
 *   STOP_IN=PATTERN STOP_AT=N   Of the changes to paths that match, in all processes together, the first N go
 *                               through. From then on every change on shared storage waits for ever, as if
 *                               the power had gone, and /mnt/slurm/stopped appears.
 *   SYNCFS_FAILS=1              syncfs flushes, and then reports someone else's full quota.
 *   LINK_MAKES_SYMLINK=1        On shared storage link() makes a symlink, as one setting has BeeGFS do.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHARED "/mnt/home/"
#define STOPPED "/mnt/slurm/stopped"

static long changes_so_far(void) {
    int counter = open("/mnt/slurm/changes", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    long count = syscall(SYS_write, counter, ".", 1) == 1 ? lseek(counter, 0, SEEK_CUR) - 1 : 0;
    close(counter);
    return count;
}

/* Also gives the name's whole path. */
static int is_shared(int at, const char *name, char path[2 * PATH_MAX]) {
    char link[40] = "/proc/self/cwd", base[PATH_MAX] = "";
    if (at != AT_FDCWD) sprintf(link, "/proc/self/fd/%d", at);
    if (*name != '/' && readlink(link, base, sizeof base - 1) < 0) return 0;
    snprintf(path, 2 * PATH_MAX, "%s%s%s", base, *base && *name ? "/" : "", name);
    return !strncmp(path, SHARED, strlen(SHARED));
}

static void change(int at, const char *name) {
    const char *pattern = getenv("STOP_IN");
    char path[2 * PATH_MAX];
    if (!pattern || !is_shared(at, name, path)) return;
    if (!fnmatch(pattern, path, 0) && changes_so_far() >= atol(getenv("STOP_AT"))) close(creat(STOPPED, 0600));
    while (!access(STOPPED, F_OK)) sleep(1);
}

#define COUNTED(type, name, parameters, arguments, at, path)         \
    type name parameters {                                           \
        change(at, path);                                            \
        return ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }

typedef const char *text;
COUNTED(int, rename, (text a, text b), (a, b), AT_FDCWD, b)
COUNTED(int, renameat, (int x, text a, int y, text b), (x, a, y, b), y, b)
COUNTED(int, renameat2, (int x, text a, int y, text b, unsigned f), (x, a, y, b, f), y, b)
COUNTED(int, symlink, (text a, text b), (a, b), AT_FDCWD, b)
COUNTED(int, symlinkat, (text a, int y, text b), (a, y, b), y, b)
COUNTED(int, unlink, (text a), (a), AT_FDCWD, a)
COUNTED(int, unlinkat, (int x, text a, int f), (x, a, f), x, a)
COUNTED(int, rmdir, (text a), (a), AT_FDCWD, a)
COUNTED(int, mkdir, (text a, mode_t m), (a, m), AT_FDCWD, a)
COUNTED(int, mkdirat, (int x, text a, mode_t m), (x, a, m), x, a)
COUNTED(int, chmod, (text a, mode_t m), (a, m), AT_FDCWD, a)
COUNTED(int, fchmod, (int x, mode_t m), (x, m), x, "")
COUNTED(int, ftruncate64, (int x, off64_t n), (x, n), x, "")
COUNTED(ssize_t, write, (int x, const void *p, size_t n), (x, p, n), x, "")
COUNTED(ssize_t, pwrite64, (int x, const void *p, size_t n, off64_t o), (x, p, n, o), x, "")

int linkat(int from_at, text from, int to_at, text to, int flags) {
    char target[2 * PATH_MAX];
    change(to_at, to);
    if (getenv("LINK_MAKES_SYMLINK") && is_shared(from_at, from, target))
        return syscall(SYS_symlinkat, target, to_at, to);
    return syscall(SYS_linkat, from_at, from, to_at, to, flags);
}

int link(text from, text to) { return linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

int syncfs(int fd) {
    int result = syscall(SYS_syncfs, fd);
    if (!getenv("SYNCFS_FAILS")) return result;
    errno = EDQUOT;
    return -1;
}
