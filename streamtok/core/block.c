// `Block`: tokens in memory, with whatever else labels them. `_native.pyi` has its arguments.
#include "objects.h"

#include <stdlib.h>
#include <string.h>

#define LARGEST ((int64_t)1 << 56)

PyTypeObject *block_type;

const Py_buffer *keep_view(Views *views, PyObject *buffer, int flags) {
    if (PyObject_GetBuffer(buffer, &views->kept[views->count], flags) < 0)
        return NULL;
    return &views->kept[views->count++];
}

bool keep_table(Views *views, PyObject *array, int width, const int64_t **values, int64_t *count) {
    const Py_buffer *view = keep_view(views, array, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
    if (!view)
        return false;
    *values = view->buf, *count = view->len / 8 / width;
    bool is_int64 =
        view->itemsize == 8 && (!strcmp(view->format, "l") || !strcmp(view->format, "q"));
    return require(is_int64 && (uintptr_t)view->buf % 8 == 0 && view->len / 8 % width == 0,
                   "a table must be aligned int64, in whole rows");
}

void release_views(Views *views) {
    while (views->count)
        PyBuffer_Release(&views->kept[--views->count]);
}

static bool parse_bytes(Views *views, PyObject *given, Bytes *bytes, const MappedFile **file) {
    PyObject *buffer, *sums;
    const Py_buffer *view;
    if (!PyArg_ParseTuple(given, "OLOL", &buffer, &bytes->skip, &sums, &bytes->sum_bytes))
        return false;
    if (PyCapsule_IsValid(buffer, MAPPED_RANGE)) {
        const MappedRange *range = PyCapsule_GetPointer(buffer, MAPPED_RANGE);
        bytes->data = range->data, bytes->size = range->stop - range->start, *file = range->file;
    } else if ((view = keep_view(views, buffer, PyBUF_SIMPLE))) {
        bytes->data = view->buf, bytes->size = view->len;
    } else {
        return false;
    }
    if (!require(0 <= bytes->skip && bytes->skip <= bytes->size, "skip is outside the buffer"))
        return false;
    if (sums == Py_None)
        return true;
    int64_t span = bytes->sum_bytes;
    if (!(view = keep_view(views, sums, PyBUF_SIMPLE)) ||
        !require(0 < span && span < LARGEST && view->len == 4 * ((bytes->size + span - 1) / span),
                 "the checksums do not cover the buffer"))
        return false;
    bytes->sums = view->buf;
    bytes->is_checked = calloc((size_t)view->len / 4 + 1, sizeof(atomic_bool));
    return bytes->is_checked || PyErr_NoMemory();
}

static bool is_offset(int64_t number) { return 0 <= number && number < LARGEST; }

static bool parse_samples(Views *views, PyObject *given, Samples *samples) {
    PyObject *offsets, *edges;
    int64_t num_edges;
    return PyArg_ParseTuple(given, "OOLLLpi", &offsets, &edges, &samples->first_byte,
                            &samples->first_token, &samples->size_at, &samples->has_shape,
                            &samples->dtype_byte) &&
           keep_table(views, offsets, 1, &samples->offsets, &samples->count) &&
           keep_table(views, edges, 1, &samples->edges, &num_edges) &&
           require(
               samples->count > 0 && num_edges == samples->count + 1 &&
                   is_offset(samples->first_byte) && is_offset(samples->first_token) &&
                   (samples->size_at == 0 || (4 <= samples->size_at && samples->size_at < LARGEST)),
               "the table of samples is not valid");
}

static bool parse(BlockObject *self, PyObject *arguments) {
    Block *block = &self->block;
    Views *views = &self->views;
    PyObject *tokens, *mask, *starts, *samples;
    if (!PyArg_ParseTuple(arguments, "iLOOOO", &block->type, &block->count, &tokens, &mask, &starts,
                          &samples))
        return false;
    const Loops *loops = loops_for(block->type, true);
    if (!require(loops, "there is no such type of token") ||
        !require(0 < block->count && block->count < LARGEST, "a block must hold tokens") ||
        !parse_bytes(views, tokens, &block->tokens, &self->files[0]))
        return false;
    if (samples != Py_None
            ? !parse_samples(views, samples, &block->samples)
            : !require(block->count * loops->size <= block->tokens.size - block->tokens.skip,
                       "the tokens do not fit their buffer"))
        return false;
    if (mask != Py_None &&
        !(parse_bytes(views, mask, &block->mask, &self->files[1]) &&
          require(block->count <= block->mask.size - block->mask.skip, "the mask is too short")))
        return false;
    block->is_indexed = starts != Py_None;
    return !block->is_indexed || keep_table(views, starts, 1, &block->starts, &block->num_starts);
}

static PyObject *block_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    BlockObject *self = (BlockObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->arguments = Py_NewRef(arguments); // They keep the maps alive.
    self->views.kept = self->room;
    if (parse(self, arguments))
        return (PyObject *)self;
    Py_DECREF(self);
    return NULL;
}

static void block_dealloc(PyObject *object) {
    BlockObject *self = (BlockObject *)object;
    PyTypeObject *type = Py_TYPE(object);
    release_views(&self->views);
    free(self->block.tokens.is_checked);
    free(self->block.mask.is_checked);
    Py_XDECREF(self->arguments);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyType_Slot slots[] = {{Py_tp_new, block_new}, {Py_tp_dealloc, block_dealloc}, {0, NULL}};
PyType_Spec block_spec = {"streamtok.core.Block", sizeof(BlockObject), 0, Py_TPFLAGS_DEFAULT,
                          slots};
