"""The commands about a lake's history: `tag` and `log`."""

import click


@click.command()
@click.argument("lake")
@click.argument("name", required=False)
@click.option("--at", metavar="COMMIT", help="Tag this commit number, or the state of this tag.")
@click.option("--delete", is_flag=True, help="Remove the tag NAME.")
def tag(lake: str, name: str | None, at: str | None, delete: bool) -> None:
    """Name the present state of LAKE, and keep its data. Without NAME, list the tags.

    The commands that query open a tagged state with --at NAME.
    """
    import camels_lake
    from camels_lake.store.log import CommitLog
    from camels_lake.store.storage import open_storage
    from camels_lake.upkeep.history import describe_tags

    if delete and at is not None:
        raise click.UsageError("--delete takes only a NAME, and no --at.")
    if name is None and (delete or at is not None):
        raise click.UsageError("Give the tag's NAME after LAKE.")
    if name is None:
        log = CommitLog.open(open_storage(lake))
        click.echo(describe_tags(log) if log.tags else f"{log.storage.location} has no tags.")
    elif delete:
        removed = camels_lake.untag(lake, name)
        click.echo(
            f"Removed the tag {removed.name} of commit {removed.commit}. `camels-lake gc` frees "
            "the data that only it needed."
        )
    else:
        made = camels_lake.tag(lake, name, at=at)
        click.echo(
            f"The tag {made.name} names commit {made.commit}. gc, drop and size limits leave its "
            "data."
        )


@click.command()
@click.argument("lake")
@click.option("--at", metavar="TAG", help="Start at this tag or commit number. Default: the last.")
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), help="The most commits to show. Default: 20."
)
@click.option("--all", "show_all", is_flag=True, help="Show every commit.")
def log(lake: str, at: str | None, limit: int | None, show_all: bool) -> None:
    """Show the commits of LAKE and their tags, newest first.

    The commands that query open the state after any commit with --at NUMBER.
    """
    from camels_lake.store.log import CommitLog
    from camels_lake.store.states import resolve_state
    from camels_lake.store.storage import open_storage
    from camels_lake.upkeep.history import describe_commits

    if show_all and limit:
        raise click.UsageError("Give --limit or --all, not both.")
    commit_log = CommitLog.open(open_storage(lake))
    last = commit_log.last_commit if at is None else resolve_state(commit_log, at)[0]
    click.echo("\n".join(describe_commits(commit_log, last, None if show_all else limit or 20)))
