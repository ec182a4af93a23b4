# Writes lme4_values.json, for test_random_effects.py: Rscript lme4_values.R
library(lme4)
data(Orthodont, package = "nlme")
chicks <- as.data.frame(ChickWeight)
chicks$Square <- chicks$Time^2
sleepstudy$w <- 1 + sleepstudy$Days %% 3
control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
fits <- list(
  intercepts = lmer(Reaction ~ Days + (1 | Subject), sleepstudy, control = control),
  slopes = lmer(Reaction ~ Days + (Days || Subject), sleepstudy, control = control),
  weighted = lmer(Reaction ~ Days + (Days || Subject), sleepstudy, weights = w, control = control),
  distant_origin = lmer(distance ~ age + (age || Subject), Orthodont, control = control),
  two_slopes = lmer(weight ~ Time + Square + (Time + Square || Chick), chicks, control = control),
  crossed = lmer(diameter ~ (1 | plate) + (1 | sample), Penicillin, control = control),
  nested = lmer(strength ~ (1 | batch) + (1 | batch:cask), Pastes, control = control),
  binomial = glmer(incidence / size ~ as.numeric(period) + (1 | herd), cbpp, binomial, weights = size, nAGQ = 0)
)
values <- lapply(fits, function(fit) {
  components <- subset(as.data.frame(VarCorr(fit)), grp != "Residual")
  list(
    coef = unname(fixef(fit)), stderr = sqrt(unname(diag(as.matrix(vcov(fit))))), variances = components$vcov,
    dispersion = sigma(fit)^2, fitted = unname(fitted(fit)[1:5])
  )
})
jsonlite::write_json(values, "lme4_values.json", digits = 8)
