// A pool of worker threads that claim tasks, so nobody waits for a thread that holds no work.
#pragma once

#include <stdbool.h>

#include "api.h"

typedef void (*TaskFunction)(const Plan *plan, const Stage *stage, int task, int thread);

double seconds_now(void);

// False if another caller has the pool. That caller's tasks give the same bits on one thread.
bool acquire_threads(int threads);
void release_threads(void);

// Runs a stage's tasks on the calling thread (number 0) and up to threads - 1 workers.
void share_tasks(TaskFunction function, const Plan *plan, const Stage *stage, int threads);
