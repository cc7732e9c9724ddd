// What the files that face Python share.
#pragma once

#include <Python.h>

#include "core.h"

_Static_assert(sizeof(int64_t) == sizeof(long long), "arguments are parsed as \"L\"");

// mapped.c

typedef struct MappedFile MappedFile;

// Python holds one in a capsule. That is no buffer, so nothing can touch it without the guard.
#define MAPPED_RANGE "streamtok.core.MappedRange"
typedef struct {
    MappedFile *file;
    uint8_t *data;
    int64_t start, stop;
} MappedRange;

PyObject *map_ranges(PyObject *module, PyObject *arguments);
PyObject *is_on_local_disk(PyObject *module, PyObject *descriptor);
// Whether each is still what its path names, as it was when mapped.
bool are_unchanged(const MappedFile **files, size_t count);

// block.c

// Buffers that stay viewed until `release_views`. Its owner provides room for as many as it keeps.
typedef struct {
    Py_buffer *kept;
    int64_t count;
} Views;

const Py_buffer *keep_view(Views *views, PyObject *buffer, int flags);
// Views contiguous int64 values, and counts their rows of `width`.
bool keep_table(Views *views, PyObject *array, int width, const int64_t **values, int64_t *count);
void release_views(Views *views);

typedef struct {
    PyObject ob_base;
    Block block;
    PyObject *arguments;
    const MappedFile *files[2];
    Views views;
    Py_buffer room[7]; // For tokens, mask, the checksums of each, and three tables.
} BlockObject;

extern PyType_Spec block_spec;
extern PyTypeObject *block_type;

// assemble.c

PyObject *assemble(PyObject *module, PyObject *arguments);

// Sets a ValueError unless `condition` holds.
static inline bool require(bool condition, const char *what) {
    if (!condition)
        PyErr_SetString(PyExc_ValueError, what);
    return condition;
}
