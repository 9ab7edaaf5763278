"""The flow, with its default settings, on 1,000 spectra of the real LH set."""

import numpy as np

import camels_lake as cl

FILES = "combined_data_k", "combined_data_pk", "pk_params_omega_m_sigma_8"


def test_the_flow_matches_linear_regression_and_knows_its_errors(shared_data, tmp_path, score_line):
    k, power, theta = (np.load(shared_data / "lh-spectra" / f"{name}.npy") for name in FILES)
    parameters = {"Omega0": theta[:, 0], "sigma8": theta[:, 1]}
    runs = [f"LH_{number}" for number in range(len(theta))]
    data = cl.learn.spectra_set_of_arrays(k, power, parameters, runs=runs)
    scores = cl.learn.train(data, tmp_path).test().scores

    design = np.column_stack([np.log10(power), np.ones(len(power))])
    seen, unseen = data.side != "test", data.side == "test"  # the flow saw validation too
    slopes = np.linalg.lstsq(design[seen], theta[seen])[0]
    linear = np.sqrt(((design[unseen] @ slopes - theta[unseen]) ** 2).mean(axis=0))
    score_line.append(
        f"real spectra {scores.rmse.Omega0:.3f} (linear {linear[0]:.3f}, "
        f"coverage {scores.coverage.Omega0:.0%})"
    )
    assert (scores.rmse <= linear).all()
    assert scores.coverage.between(0.60, 0.76).all()
