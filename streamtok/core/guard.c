// Turns the SIGBUS from a mapped file that has shrunk into a return value.
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include "core.h"

// A key, since the first use of a thread-local variable may allocate, which a handler must not.
static pthread_key_t escape_key;
static bool has_key;
static struct sigaction displaced;

static void on_signal(int number, siginfo_t *info, void *context) {
    (void)context;
    bool is_fault = info->si_code > 0 && info->si_code != SI_USER;
    sigjmp_buf *escape = pthread_getspecific(escape_key);
    // A handler that was installed in mid-copy passes a fault on by raising it again.
    if (escape && (is_fault || info->si_pid == getpid()))
        siglongjmp(*escape, 1);
    // Not ours. Whoever we displaced may pass it back to us, and must then meet the default.
    sigaction(number, &displaced, NULL);
    displaced = (struct sigaction){.sa_handler = SIG_DFL};
    raise(number);
}

void guard_install(void) {
    if (!has_key)
        has_key = pthread_key_create(&escape_key, NULL) == 0;
    // Each time, since faulthandler and torch install their handlers whenever they like.
    struct sigaction current, ours = {.sa_sigaction = on_signal};
    sigaction(SIGBUS, NULL, &current);
    if ((current.sa_flags & SA_SIGINFO) && current.sa_sigaction == on_signal)
        return;
    displaced = current;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigemptyset(&ours.sa_mask);
    sigaction(SIGBUS, &ours, NULL);
}

bool guarded(void (*work)(void *), void *argument) {
    sigjmp_buf escape;
    sigset_t bus, before;
    volatile bool finished = false;
    sigemptyset(&bus);
    sigaddset(&bus, SIGBUS);
    // A fault that finds its signal blocked kills the process.
    pthread_sigmask(SIG_UNBLOCK, &bus, &before);
    if (sigsetjmp(escape, 0) == 0 && has_key && pthread_setspecific(escape_key, &escape) == 0) {
        work(argument);
        finished = true;
    }
    if (has_key)
        pthread_setspecific(escape_key, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return finished;
}
