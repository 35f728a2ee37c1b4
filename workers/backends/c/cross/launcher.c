/* Runs under QEMU, and loads and calls kernels for the process that started it: qemu_process.py.
 * Each request and each reply is one message on the socket whose descriptor is the first argument.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

enum { LOAD, FIND, MAP, UNMAP, CALL };
enum { DONE, REFUSED, SIGNAL, FRAME };
enum { MESSAGE_BYTES = 1 << 16, MAX_FRAMES = 48 };

static struct {
    uint64_t what, first, second, unused;
    char bytes[MESSAGE_BYTES];
} __attribute__((aligned(16))) request;

static int channel;
static pid_t process;

static void reply(uint64_t what, uint64_t value, const void *bytes, size_t size) {
    uint64_t head[] = {what, value};
    struct iovec parts[] = {{head, sizeof head}, {(void *)bytes, size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    while (sendmsg(channel, &message, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) _exit(1);
}

static void reply_text(uint64_t what, uint64_t value, const char *text) {
    reply(what, value, text, strlen(text));
}

/* Returns the descriptor that came with the request, if one did. */
static int receive(void) {
    union {
        struct cmsghdr head;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control;
    struct iovec part = {&request, sizeof request};
    struct msghdr message = {0, 0, &part, 1, &control, sizeof control, 0};
    ssize_t size;
    while ((size = recvmsg(channel, &message, 0)) <= 0)
        if (size == 0 || errno != EINTR) _exit(0);
    int descriptor = -1;
    if (message.msg_controllen) memcpy(&descriptor, CMSG_DATA(&control.head), sizeof descriptor);
    return descriptor;
}

static int report_frame(uintptr_t address) {
    Dl_info owner;
    if (!dladdr((void *)address, &owner) || !owner.dli_fname) return 0;
    reply_text(FRAME, address - (uintptr_t)owner.dli_fbase, owner.dli_fname);
    return 1;
}

static _Unwind_Reason_Code report_caller(struct _Unwind_Context *context, void *count) {
    int is_exact = 0; /* Otherwise it is the address of the instruction after a call. */
    uintptr_t address = _Unwind_GetIPInfo(context, &is_exact);
    report_frame(address - !is_exact);
    return ++*(int *)count < MAX_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void report_signal(int number, siginfo_t *info, void *context) {
    static int has_reported;
    if (getpid() != process) _exit(1);
    /* Threads often fault together. The later ones wait for the first to end the process. */
    while (__atomic_exchange_n(&has_reported, 1, __ATOMIC_SEQ_CST)) pause();
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
#ifdef __aarch64__
    uintptr_t counter = registers->pc, stack = registers->sp, link = registers->regs[30];
#else
    uintptr_t counter = registers->__gregs[REG_PC], stack = registers->__gregs[REG_SP];
    uintptr_t link = registers->__gregs[REG_RA];
#endif
    uintptr_t address = (uintptr_t)info->si_addr;
    uint64_t facts[] = {info->si_code > 0, address, stack, getauxval(AT_RANDOM), 0};
    if (info->si_code > 0 && address != counter) memcpy(&facts[4], (void *)counter, 4);
    reply(SIGNAL, number, facts, sizeof facts); /* First, since unwinding may crash. */
    int count = 0;
    if (report_frame(counter)) _Unwind_Backtrace(report_caller, &count);
    report_frame(link - 1); /* For a function that has no unwind table. */
    _exit(1);
}

static void handle_signals(void) {
    static char stack[1 << 18];
    static const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGXCPU};
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    struct sigaction action = {.sa_sigaction = report_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigfillset(&action.sa_mask); /* So a fault in the handler ends the process. */
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) sigaction(numbers[i], &action, 0);
}

static uint64_t vector_bits(int is_expected) {
#ifdef __aarch64__
    (void)is_expected;
    return getauxval(AT_HWCAP) & HWCAP_SVE ? 8 * (prctl(PR_SVE_GET_VL) & PR_SVE_VL_LEN_MASK) : 0;
#else
    uint64_t bytes = 0;
    /* `vlenb`. An older QEMU does not list V among the capabilities. */
    if (is_expected) __asm__ volatile("csrr %0, 0xc22" : "=r"(bytes));
    return 8 * bytes;
#endif
}

/* Bit 0: subnormals are flushed. Bit 1: rounding is to nearest. */
static uint64_t floating_point_mode(void) {
    static volatile double tiny = 0x1p-1074, one = 1, nudge = 0x1p-60;
    return (tiny * one == 0) | (one + nudge == one - nudge) << 1;
}

static void call(void) {
    fenv_t environment;
    fegetenv(&environment);
    uint64_t before = floating_point_mode();
    ((void (*)(uint64_t, void *))request.first)(request.second, request.bytes);
    if (getpid() != process) _exit(0); /* The kernel forked, and this is the copy. */
    uint64_t after = floating_point_mode();
    fesetenv(&environment);
    reply(DONE, before | after << 2, NULL, 0);
}

static void load(void) {
    void *library = dlopen(request.bytes, RTLD_NOW | (int)request.first);
    reply_text(library ? DONE : REFUSED, (uintptr_t)library, library ? "" : dlerror());
}

static void find(void) {
    void *address = dlsym((void *)request.first, request.bytes);
    Dl_info owner;
    int is_found = address && dladdr(address, &owner);
    reply_text(DONE, is_found ? (uintptr_t)address : 0, is_found ? owner.dli_fname : "");
}

/* Maps a file, of which the first and last `guard` bytes stay unreadable. */
static void map(int file, size_t size, size_t guard) {
    char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int access = PROT_READ | PROT_WRITE, flags = MAP_SHARED | MAP_FIXED;
    int is_mapped = start != MAP_FAILED &&
                    mmap(start + guard, size - 2 * guard, access, flags, file, guard) != MAP_FAILED;
    reply_text(is_mapped ? DONE : REFUSED, (uintptr_t)start, is_mapped ? "" : strerror(errno));
    close(file);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    channel = atoi(arguments[1]);
    process = getpid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setvbuf(stdout, NULL, _IONBF, 0); /* What a kernel printed just before a crash is not lost. */
    handle_signals();
    reply(DONE, vector_bits(atoi(arguments[2])), NULL, 0);
    for (;;) {
        int file = receive();
        switch (request.what) {
        case LOAD: load(); break;
        case FIND: find(); break;
        case MAP: map(file, request.first, request.second); break;
        case UNMAP: reply(DONE, munmap((void *)request.first, request.second), NULL, 0); break;
        case CALL: call(); break;
        }
    }
}
