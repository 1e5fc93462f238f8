from sklearn.utils.estimator_checks import parametrize_with_checks

import ntrf_jax as ntrf


@parametrize_with_checks([ntrf.NTKClassifier(), ntrf.NTKRegressor()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
