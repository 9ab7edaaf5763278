"""Finding the chunks that hold some rows of a table, and copying those rows out of them."""

import numpy as np

from camels_lake.kernels.io.chunks import decode_files_in_workspace
from camels_lake.kernels.io.files import WAITS_IN_A_ROW, has_waited
from camels_lake.runtime.compiling import kernel

# The columns of a table of sheets. The last two say where a field lies among a sheet's shards.
ROWS, CHUNK_ROWS, FIRST_COLUMN, COLUMNS_PER_SHARD = range(4)
# The columns of a plan, which has a row for each stored chunk that is to be decoded.
WANTED, COMPONENT, SHARD, SLOT_IN_SHARD, SLOT_IN_FIELD, HEIGHT = range(6)


@kernel
def group_by_chunk(
    rows: np.ndarray, chunk_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Sort rows by the chunk that holds them. All must lie below the last of `chunk_starts`.

    Returns
    -------
    chunks
        The chunks that hold any of the rows, in ascending order.
    edges
        The rows of `chunks[i]` are those from `edges[i]` to `edges[i + 1]` in the next two arrays.
    offsets
        Each row's position in its chunk.
    order
        Each row's position in `rows`.
    """
    owners = np.empty(len(rows), np.int32)
    counts = np.zeros(len(chunk_starts), np.int64)
    chunk, used = 0, 0
    for index in range(len(rows)):
        row = rows[index]
        if not chunk_starts[chunk] <= row < chunk_starts[chunk + 1]:
            # This is right for a single sheet, whose chunks are equally long.
            chunk = min(row // chunk_starts[1], len(chunk_starts) - 2)
        if not chunk_starts[chunk] <= row < chunk_starts[chunk + 1]:
            chunk, above = 0, len(chunk_starts) - 1
            while above - chunk > 1:
                middle = (chunk + above) // 2
                chunk, above = (middle, above) if chunk_starts[middle] <= row else (chunk, middle)
        owners[index] = chunk
        used += counts[chunk] == 0
        counts[chunk] += 1
    chunks, edges = np.empty(used, np.int64), np.zeros(used + 1, np.int64)
    free, used = counts, 0  # each chunk's next free place takes over from its count
    for chunk in range(len(counts)):
        if counts[chunk]:
            chunks[used], edges[used + 1] = chunk, edges[used] + counts[chunk]
            free[chunk] = edges[used]
            used += 1
    offsets, order = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        chunk = owners[index]
        offsets[free[chunk]], order[free[chunk]] = rows[index] - chunk_starts[chunk], index
        free[chunk] += 1
    return chunks, edges, offsets, order


@kernel
def plan_chunk_reads(chunks: np.ndarray, sheets: np.ndarray, width: int) -> np.ndarray:
    """List what is stored of some chunks of a field with `width` components, in storage order.

    `chunks` ascend, and count through all the `sheets`. So do the field's shards, and its slots,
    of which each component has one for each chunk.
    """
    plan = np.empty((len(chunks) * width, 6), np.int64)
    planned = first_wanted = first_chunk = first_shard = 0
    for sheet in range(len(sheets)):
        if not sheets[sheet, ROWS]:
            continue
        height, per_shard = sheets[sheet, CHUNK_ROWS], sheets[sheet, COLUMNS_PER_SHARD]
        first_column, count = sheets[sheet, FIRST_COLUMN], -(-sheets[sheet, ROWS] // height)
        stop = first_wanted
        while stop < len(chunks) and chunks[stop] < first_chunk + count:
            stop += 1
        shard = first_shard
        for component in range(width):
            column = first_column + component
            shard = first_shard + column // per_shard - first_column // per_shard
            for wanted in range(first_wanted, stop):
                chunk, entry = chunks[wanted] - first_chunk, plan[planned]
                entry[WANTED], entry[COMPONENT] = wanted, component
                entry[SHARD], entry[HEIGHT] = shard, height
                entry[SLOT_IN_SHARD] = column % per_shard * count + chunk
                entry[SLOT_IN_FIELD] = first_chunk * width + component * count + chunk
                planned += 1
        first_wanted, first_chunk, first_shard = stop, first_chunk + count, shard + 1
    return plan


@kernel
def copy_rows(
    decoded: np.ndarray,
    plan: np.ndarray,
    edges: np.ndarray,
    skipped: int,
    offsets: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copy rows from the `decoded` chunks of part of a plan into `out`, over (row, component).

    The arrays are those of `group_by_chunk`. Without `offsets`, each chunk gives consecutive rows
    from its start, except that the first of all starts after the `skipped` ones.
    """
    start = 0
    for entry in range(len(plan)):
        wanted, component = plan[entry, WANTED], plan[entry, COMPONENT]
        first, stop = edges[wanted], edges[wanted + 1]
        if len(offsets):
            for index in range(first, stop):
                out[order[index], component] = decoded[start + offsets[index]]
        else:
            source = decoded[start + (skipped if wanted == 0 else 0) :]
            if out.shape[1] == 1:  # the compiler turns this case into a plain copy of memory
                target = out.reshape(-1)[first:stop]
                for index in range(stop - first):
                    target[index] = source[index]
            else:
                column = out[first:stop, component]
                for index in range(stop - first):
                    column[index] = source[index]
        start += plan[entry, HEIGHT]


@kernel
def read_rows(
    context: int,
    stored: np.ndarray,
    paths: np.ndarray,
    path_starts: np.ndarray,
    chunks: np.ndarray,
    step: int,
    room: np.ndarray,
    plan: np.ndarray,
    edges: np.ndarray,
    skipped: int,
    offsets: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> int:
    """Decode the chunks of a plan from local files into `room`, `step` at a time, and copy rows.

    The arguments are those of `decode_files_in_workspace` and of `copy_rows`. Returns how many chunks are
    done. Like `read_while_quick`, it stops early if a chunk is unreadable or the disk is slow.
    """
    watch, waits = np.zeros(4, np.int64), 0
    has_waited(watch)
    for first in range(0, len(plan), step):
        some = chunks[first : first + step]
        done = decode_files_in_workspace(
            context, stored, paths, path_starts, some, room.view(np.uint8)
        )
        copy_rows(room, plan[first : first + done], edges, skipped, offsets, order, out)
        waits = waits + 1 if has_waited(watch) else 0
        if done < len(some) or waits == WAITS_IN_A_ROW:
            return first + done
    return len(plan)
