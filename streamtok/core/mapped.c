// Ranges of local files, mapped into memory.
#include "objects.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/vfs.h>
#elif defined(__APPLE__)
#include <sys/mount.h>
#define st_mtim st_mtimespec
#endif

// A quarter of Linux's default limit, which the rest of the process needs too.
#define MOST_MAPS 16384
// The kernel cuts longer advice down to the device's read-ahead, which is often this.
#define ADVICE_BYTES (128 << 10)

typedef struct {
    uint8_t *address;
    int64_t start, stop;
} Map;

struct MappedFile {
    char *path;
    struct stat status;
    int64_t count;
    Map maps[];
};

PyTypeObject *mapped_range_type;
static int64_t num_maps; // The GIL guards it.

static int64_t page_start(int64_t byte) { return byte - byte % sysconf(_SC_PAGESIZE); }

static void let_go(MappedFile *file) {
    PyThreadState *thread = PyEval_SaveThread();
    for (Map *map = file->maps; map < file->maps + file->count && map->address; map++)
        munmap(map->address, (size_t)(map->stop - page_start(map->start)));
    PyEval_RestoreThread(thread);
    num_maps -= file->count;
    free(file->path);
    free(file);
}

static void let_go_of_capsule(PyObject *capsule) { let_go(PyCapsule_GetPointer(capsule, NULL)); }

static bool map_all(MappedFile *file, int descriptor) {
    if (fstat(descriptor, &file->status) != 0)
        return false;
    for (Map *map = file->maps; map < file->maps + file->count; map++) {
        if (map->start < 0 || map->stop <= map->start || map->stop > file->status.st_size)
            return false;
        int64_t start = page_start(map->start), size = map->stop - start;
        void *address = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, descriptor, start);
        if (address == MAP_FAILED)
            return false;
        map->address = address;
        // Or a cold disk would get a small read for each row.
        for (int64_t at = 0; at < size; at += ADVICE_BYTES)
            madvise(map->address + at, size - at < ADVICE_BYTES ? size - at : ADVICE_BYTES,
                    MADV_WILLNEED);
    }
    return true;
}

static PyObject *ranges_of(MappedFile *file) {
    PyObject *owner = PyCapsule_New(file, NULL, let_go_of_capsule);
    if (!owner) {
        let_go(file);
        return NULL;
    }
    PyObject *ranges = PyList_New(file->count);
    for (int64_t i = 0; ranges && i < file->count; i++) {
        MappedRange *range = (MappedRange *)PyType_GenericAlloc(mapped_range_type, 0);
        if (!range) {
            Py_CLEAR(ranges);
            break;
        }
        Map map = file->maps[i];
        range->owner = Py_NewRef(owner);
        range->file = file;
        range->data = map.address + (map.start - page_start(map.start));
        range->size = map.stop - map.start;
        PyList_SetItem(ranges, i, (PyObject *)range);
    }
    Py_DECREF(owner);
    return ranges;
}

PyObject *map_ranges(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor;
    const char *path;
    PyObject *pairs;
    if (!PyArg_ParseTuple(arguments, "iyO!", &descriptor, &path, &PyList_Type, &pairs))
        return NULL;
    int64_t count = PyList_Size(pairs);
    if (num_maps + count > MOST_MAPS)
        Py_RETURN_NONE;
    MappedFile *file = calloc(1, sizeof *file + (size_t)count * sizeof(Map));
    if (!file || !(file->path = strdup(path))) {
        free(file);
        return PyErr_NoMemory();
    }
    num_maps += file->count = count;
    for (int64_t i = 0; i < count; i++) {
        long long start, stop;
        PyObject *pair = PyList_GetItem(pairs, i);
        if (!pair || !PyArg_Parse(pair, "(LL)", &start, &stop)) {
            let_go(file);
            return NULL;
        }
        file->maps[i] = (Map){NULL, start, stop};
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool is_mapped = map_all(file, descriptor);
    PyEval_RestoreThread(thread);
    if (is_mapped)
        return ranges_of(file);
    let_go(file);
    Py_RETURN_NONE;
}

PyObject *is_on_local_disk(PyObject *Py_UNUSED(module), PyObject *descriptor) {
    int number = PyObject_AsFileDescriptor(descriptor);
    if (number < 0)
        return NULL;
    bool is_local = false;
    PyThreadState *thread = PyEval_SaveThread();
#if defined(__linux__)
    // ext4, XFS, Btrfs, tmpfs, overlayfs and F2FS.
    static const uint32_t kinds[] = {0xEF53,     0x58465342, 0x9123683E,
                                     0x01021994, 0x794C7630, 0xF2F52010};
    struct statfs system;
    if (fstatfs(number, &system) == 0)
        for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
            is_local |= (uint32_t)system.f_type == kinds[i];
#elif defined(__APPLE__)
    struct statfs system;
    is_local = fstatfs(number, &system) == 0 && (system.f_flags & MNT_LOCAL);
#endif
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_local);
}

static bool is_same(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

bool are_unchanged(const MappedFile **files, size_t count) {
    // Many rows share a file, so skip those that were just looked at.
    const MappedFile *seen[256] = {0};
    for (size_t i = 0; i < count; i++) {
        const MappedFile *file = files[i], **slot = &seen[file->status.st_ino % 251];
        if (*slot && is_same(&(*slot)->status, &file->status))
            continue;
        struct stat now;
        if (stat(file->path, &now) != 0 || !is_same(&now, &file->status))
            return false;
        *slot = file;
    }
    return true;
}

static void mapped_range_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(((MappedRange *)self)->owner);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyType_Slot slots[] = {{Py_tp_dealloc, mapped_range_dealloc}, {0, NULL}};
PyType_Spec mapped_range_spec = {"streamtok.core.MappedRange", sizeof(MappedRange), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
