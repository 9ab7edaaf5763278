"""Finding the chunks that contain some rows of packed tables, and copying those rows out."""

import numpy as np

from camels_lake.kernels.io.chunks import decode_files_in_workspace
from camels_lake.kernels.io.files import WAITS_IN_A_ROW, has_waited
from camels_lake.runtime.compiling import kernel

# The columns of the array that describes the packed tables, which has a row for each table. The
# last two say where a field lies among a table's shards.
ROWS, CHUNK_ROWS, FIRST_COLUMN, COLUMNS_PER_SHARD = range(4)
# The columns of a read plan, which has a row for each stored chunk that is to be decoded.
# CHUNK_INDEX is an index into the requested chunks, and HEIGHT is the chunk's number of rows.
CHUNK_INDEX, COMPONENT, SHARD, SLOT_IN_SHARD, SLOT_IN_FIELD, HEIGHT = range(6)


@kernel
def group_by_chunk(
    rows: np.ndarray, chunk_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Group row numbers by the chunk that contains them.

    `chunk_starts` has the first row of each chunk, and then the number of rows, which every one of
    `rows` must be below.

    Returns
    -------
    chunks
        The chunks that contain any of the rows, in ascending order.
    edges
        The rows of `chunks[i]` are those from `edges[i]` to `edges[i + 1]` in the next two arrays.
    offsets
        Each row's position in its chunk.
    order
        Each row's position in `rows`.
    """
    chunk_of_row = np.empty(len(rows), np.int32)
    counts = np.zeros(len(chunk_starts), np.int64)
    chunk, used = 0, 0
    for index in range(len(rows)):
        row = rows[index]
        if not chunk_starts[chunk] <= row < chunk_starts[chunk + 1]:
            # This guess is right for a single table, whose chunks are equally long.
            chunk = min(row // chunk_starts[1], len(chunk_starts) - 2)
        if not chunk_starts[chunk] <= row < chunk_starts[chunk + 1]:
            chunk, above = 0, len(chunk_starts) - 1
            while above - chunk > 1:
                middle = (chunk + above) // 2
                chunk, above = (middle, above) if chunk_starts[middle] <= row else (chunk, middle)
        chunk_of_row[index] = chunk
        used += counts[chunk] == 0
        counts[chunk] += 1
    chunks, edges = np.empty(used, np.int64), np.zeros(used + 1, np.int64)
    next_slot, used = counts, 0  # the counts are overwritten as they are used
    for chunk in range(len(counts)):
        if counts[chunk]:
            chunks[used], edges[used + 1] = chunk, edges[used] + counts[chunk]
            next_slot[chunk] = edges[used]
            used += 1
    offsets, order = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        chunk = chunk_of_row[index]
        offsets[next_slot[chunk]], order[next_slot[chunk]] = (
            rows[index] - chunk_starts[chunk],
            index,
        )
        next_slot[chunk] += 1
    return chunks, edges, offsets, order


@kernel
def plan_chunk_reads(chunks: np.ndarray, tables: np.ndarray, width: int) -> np.ndarray:
    """Return the read plan for some chunks of a field with `width` components, in storage order.

    The plan has a row for each component of each chunk, with the columns `CHUNK_INDEX` to `HEIGHT`.
    `tables` has a row for each packed table, with the columns `ROWS` to `COLUMNS_PER_SHARD`.
    `chunks` has ascending chunk numbers.

    A slot is the index of one stored chunk of one component. The numbers of chunks, of the field's
    shards and of its slots all continue from one table to the next.
    """
    plan = np.empty((len(chunks) * width, 6), np.int64)
    planned = first_index = first_chunk = first_shard = 0
    for table in range(len(tables)):
        if not tables[table, ROWS]:
            continue
        height, per_shard = tables[table, CHUNK_ROWS], tables[table, COLUMNS_PER_SHARD]
        first_column, count = tables[table, FIRST_COLUMN], -(-tables[table, ROWS] // height)
        stop = first_index
        while stop < len(chunks) and chunks[stop] < first_chunk + count:
            stop += 1
        shard = first_shard
        for component in range(width):
            column = first_column + component
            shard = first_shard + column // per_shard - first_column // per_shard
            for index in range(first_index, stop):
                chunk, entry = chunks[index] - first_chunk, plan[planned]
                entry[CHUNK_INDEX], entry[COMPONENT] = index, component
                entry[SHARD], entry[HEIGHT] = shard, height
                entry[SLOT_IN_SHARD] = column % per_shard * count + chunk
                entry[SLOT_IN_FIELD] = first_chunk * width + component * count + chunk
                planned += 1
        first_index, first_chunk, first_shard = stop, first_chunk + count, shard + 1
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
    """Copy the requested rows from decoded chunks into the output `out`, over (row, component).

    `decoded` has the chunks of `plan` end to end. `edges`, `offsets` and `order` are those of
    `group_by_chunk`. If `offsets` is empty, each chunk gives consecutive rows from its start,
    except that the very first chunk leaves out its first `skipped` rows.
    """
    start = 0
    for entry in range(len(plan)):
        chunk_index, component = plan[entry, CHUNK_INDEX], plan[entry, COMPONENT]
        first, stop = edges[chunk_index], edges[chunk_index + 1]
        if len(offsets):
            for index in range(first, stop):
                out[order[index], component] = decoded[start + offsets[index]]
        else:
            source = decoded[start + (skipped if chunk_index == 0 else 0) :]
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
    scratch: np.ndarray,
    plan: np.ndarray,
    edges: np.ndarray,
    skipped: int,
    offsets: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> int:
    """Decode the chunks of a read plan from local files, and copy the requested rows into `out`.

    `step` chunks at a time are decoded into `scratch`. The other arguments are those of
    `decode_files_in_workspace` and `copy_rows`. Returns the number of rows of `plan` that were
    done, which is fewer than all if a chunk is unreadable or the disk is slow.
    """
    watch, waits = np.zeros(4, np.int64), 0
    has_waited(watch)
    for first in range(0, len(plan), step):
        batch = chunks[first : first + step]
        done = decode_files_in_workspace(
            context, stored, paths, path_starts, batch, scratch.view(np.uint8)
        )
        copy_rows(scratch, plan[first : first + done], edges, skipped, offsets, order, out)
        waits = waits + 1 if has_waited(watch) else 0
        if done < len(batch) or waits == WAITS_IN_A_ROW:
            return first + done
    return len(plan)
