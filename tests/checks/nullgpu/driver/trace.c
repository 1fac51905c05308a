// A process's trace: one line of JSON for each event, in `$NULLGPU_TRACE/PID.jsonl`.

#include "nullgpu.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int file = -1;

// The file is created at the first event, so a process that never uses a GPU has no trace.
static void open_file(void) {
    const char *folder = getenv("NULLGPU_TRACE");
    if (!folder) return;

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.jsonl", folder, getpid());
    file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    dprintf(file, "{\"event\": \"process\", \"rank\": %s}\n", getenv("RANK") ?: "null");
}

void trace(const char *event, const char *fields, ...) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_file);
    if (file < 0) return;

    char text[1024];
    va_list arguments;
    va_start(arguments, fields);
    vsnprintf(text, sizeof text, fields, arguments);
    va_end(arguments);
    // A single unbuffered write keeps different threads' lines from mixing, and survives a kill.
    dprintf(file, "{\"event\": \"%s\", %s}\n", event, text);
}
