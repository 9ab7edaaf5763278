"""What the dashboard counts as stored."""

import camels_lake as cl
from camels_lake.dashboard.coverage import coverages


def test_dropped_products_are_not_counted(release_root, lake_root):
    products = ["subfind", "sfr"]
    cl.synthetic.write_archive(
        release_root,
        runs=["CV_0", "CV_1"],
        snapshots=90,
        products=products,
        particles=8,
        twins=False,
        volume="L25n256",
    )
    cl.ingest(release_root, lake_root)
    cl.drop_particles(lake_root, run="CV_0", products=products, force=True)
    [coverage] = coverages([(str(lake_root), "IllustrisTNG", "L25n256")])
    assert dict(coverage.sets[0].rows) == {"subfind": [1], "sfr": [1]}
