"""A replayed script's numbers are steered, so it must be unable to change any real file.

The kernel keeps that promise for the whole process tree: by a copy-on-write view of the file system
(`mounts`), or where there are no namespaces by refusing each write (`landlock`). Python's own file
functions then send a refused write to a copy (`copies`), so that the script can go on.
"""
