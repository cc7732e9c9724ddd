// What the files that face Python share.
#ifndef STREAMTOK_OBJECTS_H
#define STREAMTOK_OBJECTS_H

#include <Python.h>

#include "core.h"

// mapped.c

typedef struct MappedFile MappedFile;

// It is no buffer, so that nothing can touch its pages without the guard.
typedef struct {
    PyObject ob_base;
    PyObject *owner;
    const MappedFile *file;
    const uint8_t *data;
    int64_t size;
} MappedRange;

extern PyType_Spec mapped_range_spec;
extern PyTypeObject *mapped_range_type;
PyObject *map_ranges(PyObject *module, PyObject *arguments);
PyObject *is_on_local_disk(PyObject *module, PyObject *descriptor);
// Whether each is still what its path names, as it was when mapped.
bool are_unchanged(const MappedFile **files, size_t count);

// block.c

enum { BLOCK_VIEWS = 7 };

typedef struct {
    PyObject ob_base;
    Block block;
    PyObject *arguments;
    const MappedFile *files[2];
    Py_buffer views[BLOCK_VIEWS];
    int num_views;
} BlockObject;

extern PyType_Spec block_spec;
extern PyTypeObject *block_type;
// Views contiguous int64 values, and returns how many groups of `width` there are, or -1.
int64_t view_numbers(PyObject *array, Py_buffer *view, int width);

// assemble.c

PyObject *assemble(PyObject *module, PyObject *arguments);

// Sets a ValueError unless `condition` holds.
static inline bool require(bool condition, const char *what) {
    if (!condition)
        PyErr_SetString(PyExc_ValueError, what);
    return condition;
}

#endif
