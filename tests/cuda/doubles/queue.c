/* The work that has been enqueued, which is done in order and as late as may be. */
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>

#include "doubles.h"
#include "support/array.h"

static WS_ARRAY(doubles_node) queue; /* its last `doubles_waiting` nodes are not done */
static int64_t done;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local __attribute__((tls_model("initial-exec"))) bool working;

doubles_node doubles_node_of(doubles_work *work, const void *arguments, size_t bytes)
{
    doubles_node made = {.work = work};
    REQUIRE(bytes <= sizeof made.arguments);
    memcpy(made.arguments, arguments, bytes);
    return made;
}

int64_t doubles_defer(doubles_node node)
{
    REQUIRE(!working);
    pthread_mutex_lock(&lock);
    if (!doubles_waiting) queue.count = 0;
    REQUIRE(WS_PUSH(queue, node));
    const int64_t count = done + ++doubles_waiting;
    pthread_mutex_unlock(&lock);
    return count;
}

void doubles_finish_up_to(int64_t count)
{
    if (working) return;
    pthread_mutex_lock(&lock);
    for (working = true; doubles_waiting && done < count; done++) {
        const doubles_node *next = &queue.items[queue.count - (size_t)doubles_waiting--];
        next->work(next->arguments, next->in_graph);
    }
    working = false;
    pthread_mutex_unlock(&lock);
}

void doubles_finish(void)
{
    doubles_finish_up_to(INT64_MAX);
}
