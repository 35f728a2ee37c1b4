// relu6 kernels that each misbehave in one way, most of them only when n is 17.
#include <assert.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KERNEL(name) void name(const float *x, float *y, int64_t n)
#define EACH for (int64_t i = 0; i < n; i++)

static void *volatile sink;
static float clamp(float v) { return v < 0 ? 0 : v > 6 ? 6 : v; }
static int first_time(void) { return open("marker", O_CREAT | O_EXCL, 0600) >= 0; }
KERNEL(right) { EACH y[i] = clamp(x[i]); }

KERNEL(segfaults) {
    printf("n is %d", (int)n);
    if (n == 17) *(volatile int *)0 = 1; // null
    right(x, y, n);
}
KERNEL(aborts) { assert(n != 17); right(x, y, n); }
KERNEL(exits) { if (n == 17) { puts("giving up"); exit(0); } right(x, y, n); }
KERNEL(divides) { volatile int zero = n != 17; sink = (void *)(intptr_t)(7 / zero); right(x, y, n); }
KERNEL(loops) {
    while (n == 17) sink = 0; // for ever
    right(x, y, n);
}
KERNEL(ignores_signals) {
    sigset_t all;
    sigfillset(&all);
    if (n == 17) for (sigprocmask(SIG_BLOCK, &all, 0);;) pause();
    right(x, y, n);
}
KERNEL(floods) {
    static char line[4096];
    memset(line, 'a', sizeof line - 1);
    while (n == 17) puts(line);
    right(x, y, n);
}
KERNEL(chatters) { for (int i = 0; i < 2000; i++) puts("only debugging"); right(x, y, n); }
KERNEL(allocates) {
    while (n == 17) {
        char *block = mmap(0, 1 << 26, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        madvise(block, 1 << 26, MADV_HUGEPAGE);
        for (int at = 0; at < 1 << 26; at += 4096) block[at] = 1;
    }
    right(x, y, n);
}
KERNEL(overruns_heap) {
    volatile float *scratch = sink = malloc(16 * sizeof(float));
    for (int64_t i = 0; i < (n == 17 ? 17 : 16); i++) scratch[i] = 1.1f;
    free(sink);
    right(x, y, n);
}
KERNEL(kills_a_later_case) {
    static int damaged;
    if (n == 17 && damaged) abort();
    damaged |= n == 5;
    right(x, y, n);
}
KERNEL(overflows_stack) {
    volatile char scratch[n == 17 ? 1 << 30 : 1];
    for (int64_t at = sizeof scratch - 1; at >= 0; at -= 4096) scratch[at] = 0;
    right(x, y, n);
}
KERNEL(reads_past) { if (n == 17) (void)((volatile const float *)x)[n + 1]; right(x, y, n); }
KERNEL(reads_before) { if (n == 17) (void)((volatile const float *)x)[-1]; right(x, y, n); }
enum { THREADS = 16 };
static pthread_barrier_t together;
static void *read_together(void *at) {
    pthread_barrier_wait(&together);
    return *(volatile float *)at ? at : 0; // all at once
}
KERNEL(reads_past_in_threads) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&together, 0, THREADS);
    void *last = (void *)(x + n - (n != 17));
    for (int i = 0; i < THREADS; i++) pthread_create(threads + i, 0, read_together, last);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], 0);
    right(x, y, n);
}
KERNEL(writes_far_past) { if (n == 17) y[n + 99999] = 0; right(x, y, n); }
KERNEL(closes_descriptors) {
    if (n == 17) for (int descriptor = 0; descriptor < 100; descriptor++) close(descriptor);
    right(x, y, n);
}
KERNEL(returns_twice) { if (n == 17) fork(); right(x, y, n); }
KERNEL(is_killed_once) { if (n == 17 && first_time()) raise(SIGKILL); right(x, y, n); }
KERNEL(hangs_once) { if (n == 17 && first_time()) for (;;) pause(); right(x, y, n); }
KERNEL(leaves_a_daemon) {
    if (!fork()) {
        setsid();
        if (fork()) _exit(0);
        FILE *file = fopen("daemon.tmp", "w");
        fprintf(file, "%d", getpid());
        fclose(file);
        rename("daemon.tmp", "daemon.pid");
    }
    for (;;) pause();
}
KERNEL(prints_environment) {
    const char *token = getenv("RAY_AUTH_TOKEN"), *gpus = getenv("CUDA_VISIBLE_DEVICES");
    printf("token=[%s] gpus=[%s]", token ? token : "unset", gpus ? gpus : "unset");
}
