// Ranges of local files, mapped into memory.
#include "objects.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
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

struct MappedFile {
    char *path;
    struct stat status;
    int64_t count, num_users;
    MappedRange ranges[];
};

static int64_t num_maps; // The GIL guards it.

static int64_t into_page(int64_t byte) { return byte % sysconf(_SC_PAGESIZE); }

// The last user unmaps all the ranges.
static void let_go(MappedFile *file) {
    if (--file->num_users)
        return;
    PyThreadState *thread = PyEval_SaveThread();
    for (MappedRange *range = file->ranges; range < file->ranges + file->count; range++) {
        int64_t before = into_page(range->start);
        if (range->data)
            munmap(range->data - before, (size_t)(before + range->stop - range->start));
    }
    PyEval_RestoreThread(thread);
    num_maps -= file->count;
    free(file->path);
    free(file);
}

static void let_go_of_capsule(PyObject *capsule) {
    let_go(((MappedRange *)PyCapsule_GetPointer(capsule, MAPPED_RANGE))->file);
}

static bool map_all(MappedFile *file, int descriptor) {
    if (fstat(descriptor, &file->status) != 0)
        return false;
    for (MappedRange *range = file->ranges; range < file->ranges + file->count; range++) {
        if (range->start < 0 || range->stop <= range->start || range->stop > file->status.st_size)
            return false;
        int64_t before = into_page(range->start), size = before + range->stop - range->start;
        uint8_t *pages = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, range->start - before);
        if (pages == MAP_FAILED)
            return false;
        range->data = pages + before;
        // Or a cold disk would get a small read for each row.
        for (int64_t at = 0; at < size; at += ADVICE_BYTES)
            madvise(pages + at, size - at < ADVICE_BYTES ? size - at : ADVICE_BYTES, MADV_WILLNEED);
    }
    return true;
}

static PyObject *capsules_of(MappedFile *file, int descriptor, PyObject *pairs) {
    for (int64_t i = 0; i < file->count; i++) {
        PyObject *pair = PyList_GetItem(pairs, i);
        if (!pair || !PyArg_ParseTuple(pair, "LL", &file->ranges[i].start, &file->ranges[i].stop))
            return NULL;
        file->ranges[i].file = file;
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool is_mapped = map_all(file, descriptor);
    PyEval_RestoreThread(thread);
    if (!is_mapped)
        Py_RETURN_NONE;
    PyObject *capsules = PyList_New(file->count);
    for (int64_t i = 0; capsules && i < file->count; i++) {
        PyObject *capsule = PyCapsule_New(&file->ranges[i], MAPPED_RANGE, let_go_of_capsule);
        file->num_users += capsule != NULL;
        if (!capsule || PyList_SetItem(capsules, i, capsule) < 0)
            Py_CLEAR(capsules);
    }
    return capsules;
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
    MappedFile *file = calloc(1, sizeof *file + (size_t)count * sizeof(MappedRange));
    if (!file || !(file->path = strdup(path))) {
        free(file);
        return PyErr_NoMemory();
    }
    num_maps += file->count = count;
    file->num_users = 1;
    PyObject *capsules = capsules_of(file, descriptor, pairs);
    let_go(file);
    return capsules;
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
