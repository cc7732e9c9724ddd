// The extension module. `_native.pyi` describes what it offers.
#include "objects.h"

static PyObject *span_checksums(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data;
    Py_ssize_t span;
    int plain = false;
    if (!PyArg_ParseTuple(arguments, "y*n|p", &data, &span, &plain))
        return NULL;
    PyObject *sums = NULL;
    if (require(span > 0, "a span must hold bytes"))
        sums = PyBytes_FromStringAndSize(NULL, 4 * (data.len / span + (data.len % span > 0)));
    if (sums) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(sums);
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t at = 0, size; at < data.len; at += size) {
            size = data.len - at < span ? data.len - at : span;
            uint32_t sum = crc32c((const uint8_t *)data.buf + at, size, plain);
            for (int i = 0; i < 4; i++)
                *out++ = (uint8_t)(sum >> 8 * i);
        }
        PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&data);
    return sums;
}

static PyMethodDef functions[] = {
    {"assemble", assemble, METH_VARARGS, NULL},
    {"map_ranges", map_ranges, METH_VARARGS, NULL},
    {"is_on_local_disk", is_on_local_disk, METH_O, NULL},
    {"span_checksums", span_checksums, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "streamtok.core._native",
                                 .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    sums_prepare();
    PyObject *module = PyModule_Create(&definition);
    if (module && (block_type = (PyTypeObject *)PyType_FromSpec(&block_spec)) &&
        PyModule_AddType(module, block_type) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
