/* Trains the step that digits_export.py exports, and saves the trained state over the old one.
 *
 *     train STATE BATCHES EPOCHS */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "digits.h"

enum { BATCH = 36, PIXELS = 64, MOST_BATCHES = 64 };

typedef struct {
    float images[BATCH][PIXELS];
    int64_t labels[BATCH];
} batch;

static batch batches[MOST_BATCHES];

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* getrusage would count the memory of the Python that started us. */
static void print_peak_memory(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    if (!status) return;
    char line[256];
    for (long kib = 0; fgets(line, sizeof line, status);)
        if (sscanf(line, "VmHWM: %ld", &kib) == 1) printf("  peak memory        %ld KiB\n", kib);
    fclose(status);
}

/* Returns NULL, or what went wrong. */
static const char *train(digits_state *state, size_t count, int epochs)
{
    double total = 0, began = seconds();
    for (int epoch = 0; epoch < epochs; epoch++) {
        total = 0;
        for (batch *next = batches; next < batches + count; next++) {
            float loss = 0;
            if (digits_run(state, (void *[]){next->images, next->labels}, (void *[]){&loss}))
                return "a label is out of range";
            total += loss;
        }
    }
    double step_seconds = (seconds() - began) / epochs / (double)count;
    printf("  last epoch's loss  %.6f\n", total / (double)count);
    printf("  step time          %.1f us\n", step_seconds * 1e6);
    return NULL;
}

int main(int word_count, char **words)
{
    FILE *file = word_count == 4 ? fopen(words[2], "rb") : NULL;
    size_t count = file ? fread(batches, sizeof *batches, MOST_BATCHES, file) : 0;
    if (file) fclose(file);
    if (!count || atoi(words[3]) < 1) {
        fprintf(stderr, "usage: %s STATE BATCHES EPOCHS\n", words[0]);
        return 2;
    }
    digits_error error;
    digits_state *state = digits_create(words[1], 0, 0, &error);
    const char *problem = state ? train(state, count, atoi(words[3])) : error.message;
    if (!problem && digits_save(state, words[1], &error)) problem = error.message;
    digits_free(state);
    if (problem)
        fprintf(stderr, "%s\n", problem);
    else
        print_peak_memory();
    return problem != NULL;
}
