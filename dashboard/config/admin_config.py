from django.contrib.admin.apps import AdminConfig


class RoleAdminConfig(AdminConfig):
    default_site = "dashboard.auth.admin_site.RoleAdminSite"
