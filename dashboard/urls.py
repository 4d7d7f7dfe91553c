from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from dashboard.views import backfill, deployments, findings, health, overview, preferences

urlpatterns = [
    path("", overview.overview, name="overview"),
    path("backfills/<int:pk>/", backfill.backfill_page, name="backfill"),
    path("findings/", findings.finding_list, name="findings"),
    path("findings/<int:pk>/acknowledge/", findings.acknowledge, name="acknowledge"),
    path("deployments/", deployments.deployment_list, name="deployments"),
    path("deployments/new/", deployments.connect_form, name="connect"),
    path("deployments/<int:pk>/", deployments.connect_form, name="edit_deployment"),
    path("deployments/<int:pk>/remove/", deployments.remove, name="remove_deployment"),
    path("preferences/", preferences.preferences, name="preferences"),
    path("login/", LoginView.as_view(template_name="login.html"), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("healthz", health.healthz, name="healthz"),
    path("admin/", admin.site.urls),
]
