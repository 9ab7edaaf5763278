"""Parameters of the calls that read halo catalogs."""

KIND = """
kind
    The catalog: "halos" (friends-of-friends groups), "subhalos" (Subfind) or "rockstar". To
    choose among Rockstar's files, use "rockstar_hlist", "rockstar_out", "rockstar_binary" or
    "rockstar_particles".
"""

CUT = """
where
    A condition that rows must meet, such as "Group_M_Crit200 > 1e13", in the catalog's unit
    system. With None, all rows pass.
top
    The number of rows to keep in each box, largest first, among those that pass `where`. By
    default, all are kept in the catalog's order.
by
    The field or expression by which `top` ranks the rows. Give both or neither.
"""
