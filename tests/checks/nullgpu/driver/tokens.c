// Made-up tokens for the built-in sampler. Without NULLGPU_DATA every download is zero, so the sampler
// would draw token 0 for ever.
//
// To draw tokens, the sampler uploads a uniform random number for each row, runs a kernel, and downloads a
// token and a log-probability for each row. The kernel is `_draw_tokens`, or `searchsorted` among plain
// operators. This file derives each token from its row's random number, so episodes depend on their seeds
// as they do on a real GPU. Greedy decoding has no random numbers, and gets token 0.

#include "nullgpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ROWS 4096
// The id of the digit 0, both in Qwen3's vocabulary and in a byte-level tokenizer's.
#define FIRST_DIGIT 15

typedef struct {
    float token;
    float logprob;
} Draw;

static __thread float uniform[MAX_ROWS];
static __thread size_t rows;
// Whether no kernel has been launched since the last upload.
static __thread bool has_just_uploaded;
static __thread bool has_drawn;

void note_upload(const void *host, size_t bytes) {
    if (bytes > sizeof uniform) return;
    memcpy(uniform, host, bytes);
    rows = bytes / sizeof *uniform;
    has_just_uploaded = true;
}

void note_kernel(const char *name) {
    bool is_fused_draw = has_just_uploaded && strcmp(name, "_draw_tokens") == 0;
    if (is_fused_draw || strstr(name, "searchsorted")) has_drawn = true;
    has_just_uploaded = false;
}

void invent_tokens(void *host, size_t bytes) {
    bool is_the_draw = has_drawn && bytes == rows * sizeof(Draw);
    has_drawn = false;
    if (!is_the_draw) return;

    int stop_token = atoi(getenv("NULLGPU_STOP_TOKEN"));
    int turn_tokens = atoi(getenv("NULLGPU_TURN_TOKENS"));
    Draw *draws = host;
    for (size_t row = 0; row < rows; row++) {
        bool stops = uniform[row] * turn_tokens < 1;
        int digit = (int)(uniform[row] * 10000) % 10;
        draws[row] = (Draw){.token = stops ? stop_token : FIRST_DIGIT + digit, .logprob = -1};
    }
}
