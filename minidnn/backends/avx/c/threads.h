// A pool of worker threads that claim tasks, so nobody waits for a thread that holds no work.
#pragma once

#include <stdbool.h>

typedef void (*TaskFunction)(const void *context, int task, int thread);

double seconds_now(void);

// False if another caller has the pool. That caller's tasks give the same bits on one thread.
bool acquire_threads(int threads);
void release_threads(void);

// Runs tasks 0 to count - 1 on the calling thread (number 0) and up to threads - 1 workers.
void share_tasks(TaskFunction function, const void *context, int count, int threads);
