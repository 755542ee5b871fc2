#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include "cpu.h"

// A thread that waits spins for about as long as another's task can take, and then sleeps.
static const double LEAST_SPIN = 200e-6, MOST_SPIN = 3e-3;
enum { WORKER_STACK_BYTES = 1 << 20, FIELD_BITS = 20, FIELD_MASK = (1 << FIELD_BITS) - 1 };

static struct Pool {
    // The unclaimed tasks [front, back) and the thread limit, in one word to claim atomically.
    _Alignas(64) _Atomic uint64_t offer;
    TaskFunction function;
    const Plan *plan;
    const Stage *stage;
    // The tasks that workers have ever finished. Only they write it, and only the caller reads it:
    // each time that a line changes cores costs as much as a small task.
    _Alignas(64) atomic_uint finished_tasks;
    _Alignas(64) unsigned awaited_tasks;
    atomic_bool taken;
    _Alignas(64) atomic_int sleeping_workers;
    atomic_bool caller_sleeps;
    int workers;
    pthread_mutex_t mutex;
    pthread_cond_t offered, finished;
} pool = {.mutex = PTHREAD_MUTEX_INITIALIZER,
          .offered = PTHREAD_COND_INITIALIZER,
          .finished = PTHREAD_COND_INITIALIZER};

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int front_of(uint64_t offer) { return (int)(offer & FIELD_MASK); }
static int back_of(uint64_t offer) { return (int)(offer >> FIELD_BITS & FIELD_MASK); }
static bool is_open(uint64_t offer, int thread) {
    return front_of(offer) < back_of(offer) && thread < (int)(offer >> 2 * FIELD_BITS);
}

static bool has_work(int thread) { return is_open(atomic_load(&pool.offer), thread); }
static bool all_finished(int thread) {
    return (void)thread, atomic_load(&pool.finished_tasks) == pool.awaited_tasks;
}

static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&pool.mutex);
    pthread_cond_broadcast(condition);
    pthread_mutex_unlock(&pool.mutex);
}

// The caller takes from the front and workers from the back, so with two threads the same
// samples meet the same cache in every stage. Returns -1 when nothing is left.
static int claim(int thread) {
    uint64_t offer = atomic_load(&pool.offer);
    while (is_open(offer, thread)) {
        uint64_t rest = thread == 0 ? offer + 1 : offer - (1 << FIELD_BITS);
        if (atomic_compare_exchange_weak(&pool.offer, &offer, rest))
            return thread == 0 ? front_of(offer) : back_of(rest);
    }
    return -1;
}

// Returns how many tasks it ran.
static int work(int thread) {
    int done = 0;
    for (int task; (task = claim(thread)) >= 0; done++) {
        // An unfinished task keeps the caller waiting, so what it offered stays valid.
        pool.function(pool.plan, pool.stage, task, thread);
        if (thread != 0) {
            atomic_fetch_add(&pool.finished_tasks, 1);
            if (atomic_load(&pool.caller_sleeps))
                wake(&pool.finished);
        }
    }
    return done;
}

static bool spin_briefly(bool (*ready)(int), int thread) {
    for (int spin = 0; spin < 256; spin++) {
        if (ready(thread))
            return true;
        pause_briefly();
    }
    return false;
}

// The thread has run `tasks` since `start`.
static bool spin_until(bool (*ready)(int), int thread, double start, int tasks) {
    if (spin_briefly(ready, thread))
        return true;
    double now = seconds_now(), patience = LEAST_SPIN + (tasks ? 2 * (now - start) / tasks : 0);
    double deadline = now + (patience < MOST_SPIN ? patience : MOST_SPIN);
    do {
        // Better to lose the core now than while holding a task.
        sched_yield();
        if (spin_briefly(ready, thread))
            return true;
    } while (seconds_now() < deadline);
    return false;
}

static void *serve(void *number) {
    int thread = (int)(intptr_t)number;
    for (;;) {
        double start = seconds_now();
        if (spin_until(has_work, thread, start, work(thread)))
            continue;
        pthread_mutex_lock(&pool.mutex);
        atomic_fetch_add(&pool.sleeping_workers, 1);
        // Waking for an offer that is already gone still means that more will follow.
        while (!has_work(thread)) {
            pthread_cond_wait(&pool.offered, &pool.mutex);
            if (thread < (int)(atomic_load(&pool.offer) >> 2 * FIELD_BITS))
                break;
        }
        atomic_fetch_sub(&pool.sleeping_workers, 1);
        pthread_mutex_unlock(&pool.mutex);
    }
    return NULL;
}

// Only the forking thread lives on in a child, so its pool starts from nothing.
static void forget_workers(void) {
    pool = (struct Pool){.mutex = PTHREAD_MUTEX_INITIALIZER,
                         .offered = PTHREAD_COND_INITIALIZER,
                         .finished = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

static void start_workers(int count) {
    // Workers inherit this mask, which leaves signals to Python's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    // If the system refuses a thread, the others claim its tasks.
    for (pthread_t thread; pool.workers < count; pool.workers++)
        if (pthread_create(&thread, &attributes, serve, (void *)(intptr_t)(pool.workers + 1)))
            break;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

bool acquire_threads(int threads) {
    if (atomic_exchange(&pool.taken, true))
        return false;
    if (pool.workers < threads - 1)
        start_workers(threads - 1);
    return true;
}

void release_threads(void) { atomic_store(&pool.taken, false); }

void share_tasks(TaskFunction function, const Plan *plan, const Stage *stage, int threads) {
    pool.function = function;
    pool.plan = plan;
    pool.stage = stage;
    // The first task is never on offer, so the caller and a worker do not collide as they start.
    uint64_t rest = (uint64_t)stage->tasks << FIELD_BITS | 1;
    atomic_store(&pool.offer, (uint64_t)threads << 2 * FIELD_BITS | rest);
    if (atomic_load(&pool.sleeping_workers) > pool.workers - (threads - 1))
        wake(&pool.offered);
    double start = seconds_now();
    function(plan, stage, 0, 0);
    int done = 1 + work(0);
    pool.awaited_tasks += (unsigned)(stage->tasks - done);
    if (spin_until(all_finished, 0, start, done))
        return;
    // A worker has lost its core. Sleeping frees this one for it.
    pthread_mutex_lock(&pool.mutex);
    atomic_store(&pool.caller_sleeps, true);
    while (!all_finished(0))
        pthread_cond_wait(&pool.finished, &pool.mutex);
    atomic_store(&pool.caller_sleeps, false);
    pthread_mutex_unlock(&pool.mutex);
}
