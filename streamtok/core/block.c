// `Block`: tokens in memory, with whatever else labels them. `_native.pyi` has its arguments.
#include "objects.h"

#include <stdlib.h>
#include <string.h>

#define LARGEST ((int64_t)1 << 56)

PyTypeObject *block_type;

int64_t view_numbers(PyObject *array, Py_buffer *view, int width) {
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
        return -1;
    bool is_int64 =
        view->itemsize == 8 && (!strcmp(view->format, "l") || !strcmp(view->format, "q"));
    if (require(is_int64 && (uintptr_t)view->buf % 8 == 0 && view->len / 8 % width == 0,
                "a table must be aligned int64, in whole rows"))
        return view->len / 8 / width;
    PyBuffer_Release(view);
    return -1;
}

static const int64_t *keep_numbers(BlockObject *self, PyObject *array, int64_t *count) {
    Py_buffer *view = &self->views[self->num_views];
    if ((*count = view_numbers(array, view, 1)) < 0)
        return NULL;
    self->num_views++;
    return view->buf;
}

static bool keep_bytes(BlockObject *self, PyObject *buffer, const uint8_t **data, int64_t *size) {
    Py_buffer *view = &self->views[self->num_views];
    if (PyObject_GetBuffer(buffer, view, PyBUF_SIMPLE) < 0)
        return false;
    self->num_views++;
    *data = view->buf;
    *size = view->len;
    return true;
}

static bool parse_bytes(BlockObject *self, PyObject *given, Bytes *bytes, const MappedFile **file) {
    PyObject *buffer, *sums;
    long long skip, sum_bytes;
    if (!require(PyTuple_Check(given), "values must be a tuple") ||
        !PyArg_ParseTuple(given, "OLOL", &buffer, &skip, &sums, &sum_bytes))
        return false;
    if (Py_TYPE(buffer) == mapped_range_type) {
        MappedRange *range = (MappedRange *)buffer;
        bytes->data = range->data, bytes->size = range->size, *file = range->file;
    } else if (!keep_bytes(self, buffer, &bytes->data, &bytes->size)) {
        return false;
    }
    bytes->skip = skip;
    if (!require(0 <= skip && skip <= bytes->size, "skip is outside the buffer"))
        return false;
    if (sums == Py_None)
        return true;
    int64_t size;
    if (!keep_bytes(self, sums, &bytes->sums, &size) ||
        !require(0 < sum_bytes && sum_bytes < LARGEST &&
                     size == 4 * ((bytes->size + sum_bytes - 1) / sum_bytes),
                 "the checksums do not cover the buffer"))
        return false;
    bytes->sum_bytes = sum_bytes;
    bytes->is_checked = calloc((size_t)size / 4 + 1, sizeof(atomic_bool));
    return bytes->is_checked || PyErr_NoMemory();
}

static bool parse_samples(BlockObject *self, PyObject *given, Samples *samples) {
    PyObject *offsets, *edges;
    long long first_byte, first_token, size_at;
    int64_t num_edges = 0;
    if (!require(PyTuple_Check(given), "samples must be a tuple") ||
        !PyArg_ParseTuple(given, "OOLLLpi", &offsets, &edges, &first_byte, &first_token, &size_at,
                          &samples->has_shape, &samples->dtype_byte))
        return false;
    samples->first_byte = first_byte, samples->first_token = first_token;
    samples->size_at = size_at;
    samples->offsets = keep_numbers(self, offsets, &samples->count);
    if (samples->count >= 0)
        samples->edges = keep_numbers(self, edges, &num_edges);
    return !PyErr_Occurred() &&
           require(samples->count > 0 && num_edges == samples->count + 1 && 0 <= first_byte &&
                       first_byte < LARGEST && 0 <= first_token && first_token < LARGEST &&
                       (size_at == 0 || (4 <= size_at && size_at < LARGEST)),
                   "the table of samples is not valid");
}

static bool parse(BlockObject *self, PyObject *arguments) {
    Block *block = &self->block;
    PyObject *tokens, *mask, *starts, *samples;
    long long count;
    if (!PyArg_ParseTuple(arguments, "iLOOOO", &block->type, &count, &tokens, &mask, &starts,
                          &samples))
        return false;
    const Loops *loops = loops_for(block->type, true);
    block->count = count;
    if (!require(loops, "there is no such type of token") ||
        !require(0 < count && count < LARGEST, "a block must hold tokens") ||
        !parse_bytes(self, tokens, &block->tokens, &self->files[0]))
        return false;
    if (samples != Py_None
            ? !parse_samples(self, samples, &block->samples)
            : !require(count * loops->size <= block->tokens.size - block->tokens.skip,
                       "the tokens do not fit their buffer"))
        return false;
    if (mask != Py_None &&
        !(parse_bytes(self, mask, &block->mask, &self->files[1]) &&
          require(count <= block->mask.size - block->mask.skip, "the mask is too short")))
        return false;
    block->is_indexed = starts != Py_None;
    if (block->is_indexed)
        block->starts = keep_numbers(self, starts, &block->num_starts);
    return block->num_starts >= 0;
}

static PyObject *block_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    if (!require(!keywords, "Block takes no keywords"))
        return NULL;
    BlockObject *self = (BlockObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->arguments = Py_NewRef(arguments); // They keep the maps alive.
    if (parse(self, arguments))
        return (PyObject *)self;
    Py_DECREF(self);
    return NULL;
}

static void block_dealloc(PyObject *object) {
    BlockObject *self = (BlockObject *)object;
    PyTypeObject *type = Py_TYPE(object);
    while (self->num_views)
        PyBuffer_Release(&self->views[--self->num_views]);
    free(self->block.tokens.is_checked);
    free(self->block.mask.is_checked);
    Py_XDECREF(self->arguments);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *is_mapped(PyObject *object, void *Py_UNUSED(closure)) {
    BlockObject *self = (BlockObject *)object;
    return PyBool_FromLong(self->files[0] || self->files[1]);
}

static PyGetSetDef properties[] = {{.name = "is_mapped", .get = is_mapped}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_new, block_new}, {Py_tp_dealloc, block_dealloc}, {Py_tp_getset, properties}, {0, NULL}};
PyType_Spec block_spec = {"streamtok.core.Block", sizeof(BlockObject), 0, Py_TPFLAGS_DEFAULT,
                          slots};
