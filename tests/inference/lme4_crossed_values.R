# Writes lme4_crossed_values.json, for test_crossed_variances.py: Rscript lme4_crossed_values.R
library(lme4)
lectures <- transform(InstEval, service = as.numeric(service) - 1)
fits <- list(
  intercepts = lmer(y ~ service + (1 | s) + (1 | d), lectures),
  slopes = lmer(y ~ service + (1 | s) + (service || d) + (1 | dept), lectures)
)
values <- lapply(fits, function(fit) {
  components <- subset(as.data.frame(VarCorr(fit)), grp != "Residual")
  list(
    coef = unname(fixef(fit)), stderr = sqrt(unname(diag(as.matrix(vcov(fit))))), variances = components$vcov,
    dispersion = sigma(fit)^2
  )
})
jsonlite::write_json(values, "lme4_crossed_values.json", digits = 6)
